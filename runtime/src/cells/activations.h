// Activations of a vector, accurate to a few units in the last place. NaN stays NaN.
#pragma once

#include "base/vec.h"
#include "cells/loop.h"

namespace compressproj::COMPRESSPROJ_ISA {

inline Vec Clip(Vec x, float limit) {
  Vec high = Splat(limit), low = -high;
#ifdef __AVX2__
  asm("" : "+v"(high), "+v"(low));  // GCC takes min and max only for bounds that it does not know.
#endif
  x = x > high ? high : x;
  return x < low ? low : x;
}

// exp(x) = power (1 + series), with x = n ln 2 + r, power = 2ⁿ and series = exp(r) - 1.
struct Exponential {
  Vec power, series;
};

inline Exponential Expand(Vec x, float limit) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  constexpr double kLn2 = 0.693147180559945309;
  constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = kLn2 - kLn2High;
  x = Clip(x, limit);
  const Vec shifted = x * static_cast<float>(1 / kLn2) + kRounder, n = shifted - kRounder;
  const Vec r = x - n * kLn2High - n * kLn2Low;
  Vec series = r * (1.0f / 5040) + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * (r * r) + r;
  const Bits exponent = (Load<Bits>(&shifted) + 127) << 23;
  return {Load(&exponent), series};
}

// At -88 the bits of the power are those of 0, so a masked logit gets no probability at all.
inline Vec Exp(Vec x) {
  const auto [power, series] = Expand(x, 88);
  return power * series + power;
}

// Unlike Exp(x) - 1, this keeps its precision near 0.
inline Vec ExpMinusOne(Vec x) {
  const auto [power, series] = Expand(x, 87);
  return power * series + (power - 1.0f);
}

inline Vec Sigmoid(Vec x) { return 1.0f / (ExpMinusOne(-x) + 2.0f); }

inline Vec Tanh(Vec x) {
  const Vec e = ExpMinusOne(x + x);
  return e / (e + 2.0f);
}

inline Vec Activate(Activation activation, Vec x) {
  if (activation == Activation::kTanh) return Tanh(x);
  if (activation == Activation::kSigmoid) return Sigmoid(x);
  if (activation == Activation::kRelu) return x < 0.0f ? Vec{} : x;
  return x;
}

// Returns the gradient of an activation's input, from its result y.
inline Vec ActivationGradient(Activation activation, Vec y, Vec dy) {
  if (activation == Activation::kTanh) return dy * (1.0f - y * y);
  if (activation == Activation::kSigmoid) return dy * y * (1.0f - y);
  if (activation == Activation::kRelu) return y > 0.0f ? dy : Vec{};
  return dy;
}

}  // namespace compressproj::COMPRESSPROJ_ISA
