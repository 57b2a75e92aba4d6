// Functions that are applied entry by entry.
#pragma once

#include <cmath>

#include "cells/activations.h"
#include "inference/kernels.h"

namespace compressproj::COMPRESSPROJ_ISA {

// For the rarer functions, which the C library computes.
template <typename F, typename... Vectors>
inline Vec EachLane(const F& f, Vectors... x) {
  Vec y;
  for (int i = 0; i < kLanes; ++i) y[i] = f(x[i]...);
  return y;
}

// Both hand a NaN on, from either side.
inline Vec Maximum(Vec a, Vec b) { return ((a > b) | (a != a)) ? a : b; }
inline Vec Minimum(Vec a, Vec b) { return ((a < b) | (a != a)) ? a : b; }

inline Vec Between(Vec x, float low, float high) {
  return Minimum(Maximum(x, Splat(low)), Splat(high));
}

inline Vec Abs(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }
inline Vec Sqrt(Vec x) {
  return EachLane([](float v) { return __builtin_sqrtf(v); }, x);
}
// A cell's Sigmoid never falls below 1e-38, which would show in a product with a huge number.
inline Vec Logistic(Vec x) { return x < -87.0f ? Vec{} : Sigmoid(x); }
// x Logistic(gate), with one step less to wait for.
inline Vec Gated(Vec x, Vec gate) { return (gate < -87.0f ? 0.0f * x : x) / (Exp(-gate) + 1.0f); }
inline Vec HardSigmoid(Vec x) { return Between(x + 3.0f, 0, 6) / 6.0f; }
inline Vec Softplus(Vec x) { return Maximum(x, Vec{}) + EachLane(log1pf, Exp(-Abs(x))); }

// The normal distribution's share below x. With z = |x| / √2 and t = 1 / (1 + z / 2), the logarithm
// of erfc(z) / t is -z² and a smooth rest, to which these terms in t - 1/2 were fitted up to z
// = 10.
inline Vec NormalShare(Vec x) {
  constexpr float kTerms[] = {1.70503020e-01f, -4.35695425e-02f, -2.68034071e-01f, 1.12011656e-01f,
                              2.79810280e-01f, -1.57916710e-01f, -3.75079960e-01f, 1.89372927e-01f,
                              1.34528565e+00f, -6.71794116e-01f};
  const Vec t = 1.0f / (1.0f + Abs(x) * 0.35355339f);
  Vec rest{};
  for (const float term : kTerms) rest = rest * (t - 0.5f) + term;
  const Vec tail = 0.5f * t * Exp(rest - 0.5f * x * x);
  return x > 0.0f ? 1.0f - tail : tail;
}

// Calls use(f), where f maps a vector. The choice is thus made once for a whole array.
template <typename Use>
[[gnu::always_inline]] inline auto WithUnary(const Function& function, const Use& use) {
  const float a = function.a, b = function.b;
  const auto library = [&](float (*f)(float)) {
    return use([f](Vec x) { return EachLane(f, x); });
  };
  // clang-format off
  switch (function.kind) {
    case Unary::kLinear: break;
    case Unary::kAffine: return use([=](Vec x) { return a * x + b; });
    case Unary::kClip: return use([=](Vec x) { return Between(x, a, b); });
    case Unary::kRelu: return use([](Vec x) { return x < 0.0f ? Vec{} : x; });
    case Unary::kLeakyRelu: return use([=](Vec x) { return x < 0.0f ? a * x : x; });
    case Unary::kQuickSigmoid:  // Only a cell takes the short cuts that these names allow.
    case Unary::kSigmoid: return use([](Vec x) { return Logistic(x); });
    case Unary::kQuickTanh:
    case Unary::kTanh: return use([](Vec x) { return Tanh(x); });
    case Unary::kHardSigmoid: return use([](Vec x) { return HardSigmoid(x); });
    case Unary::kElu: return use([=](Vec x) { return x > 0.0f ? b * x : a * ExpMinusOne(x); });
    case Unary::kSilu: return use([](Vec x) { return Gated(x, x); });
    case Unary::kHardSilu: return use([](Vec x) { return x * HardSigmoid(x); });
    case Unary::kSoftplus: return use([](Vec x) { return Softplus(x); });
    case Unary::kSoftsign: return use([](Vec x) { return x / (1.0f + Abs(x)); });
    case Unary::kMish: return use([](Vec x) { return x * Tanh(Softplus(x)); });
    case Unary::kGelu: return use([](Vec x) { return x * NormalShare(x); });
    case Unary::kTanhGelu:
      return use([](Vec x) { return Gated(x, 1.59576912f * (x + 0.044715f * x * x * x)); });
    case Unary::kAbs: return use([](Vec x) { return Abs(x); });
    case Unary::kSqrt: return use([](Vec x) { return Sqrt(x); });
    case Unary::kExp: return library(expf);
    case Unary::kLog: return library(logf);
    case Unary::kLog1p: return library(log1pf);
    case Unary::kSin: return library(sinf);
    case Unary::kCos: return library(cosf);
    case Unary::kErf: return library(erff);
    case Unary::kFloor: return library(floorf);
    case Unary::kRound: return library(nearbyintf);
    case Unary::kTruncate: return library(truncf);
    case Unary::kExpm1: return library(expm1f);
    case Unary::kRamp: return use([=](Vec x) { return Between(a * x + b, 0, 1); });
  }
  // clang-format on
  return use([](Vec x) { return x; });
}

template <typename Use>
[[gnu::always_inline]] inline auto WithBinary(Binary kind, const Use& use) {
  const Vec one = Splat(1);
  // clang-format off
  switch (kind) {
    case Binary::kAdd: break;
    case Binary::kSubtract: return use([](Vec a, Vec b) { return a - b; });
    case Binary::kMultiply: return use([](Vec a, Vec b) { return a * b; });
    case Binary::kDivide: return use([](Vec a, Vec b) { return a / b; });
    case Binary::kMaximum: return use([](Vec a, Vec b) { return Maximum(a, b); });
    case Binary::kMinimum: return use([](Vec a, Vec b) { return Minimum(a, b); });
    case Binary::kPower: return use([](Vec a, Vec b) { return EachLane(powf, a, b); });
    case Binary::kArctan2: return use([](Vec a, Vec b) { return EachLane(atan2f, a, b); });
    case Binary::kEqual: return use([=](Vec a, Vec b) { return a == b ? one : Vec{}; });
    case Binary::kNotEqual: return use([=](Vec a, Vec b) { return a != b ? one : Vec{}; });
    case Binary::kLess: return use([=](Vec a, Vec b) { return a < b ? one : Vec{}; });
    case Binary::kLessEqual: return use([=](Vec a, Vec b) { return a <= b ? one : Vec{}; });
    case Binary::kPrelu: return use([](Vec a, Vec b) { return a < 0.0f ? a * b : a; });
    case Binary::kKeep: return use([](Vec a, Vec b) { return b != 0.0f ? a : Vec{}; });
  }
  // clang-format on
  return use([](Vec a, Vec b) { return a + b; });
}

[[gnu::noinline]] inline Vec Apply(const Function& function, Vec x) {
  return WithUnary(function, [&](const auto& f) { return f(x); });
}

// The last, partial vector goes through Apply, so that each function's loop stays small.
inline void MapUnary(const Function& function, const float* x, const float* bias, float* y,
                     Size count) {
  const Size whole = count / kLanes * kLanes, rest = count - whole;
  WithUnary(function, [&](const auto& f) {
    for (Size i = 0; i < whole; i += kLanes) {
      Store(y + i, f(bias ? Load(x + i) + Load(bias + i) : Load(x + i)));
    }
  });
  if (rest == 0) return;
  const Vec last = Load(x + whole, rest);
  Store(y + whole, Apply(function, bias ? last + Load(bias + whole, rest) : last), rest);
}

inline void MapBinary(Binary kind, Operand left, Operand right, float* y, Size count) {
  const Size whole = count / kLanes * kLanes, rest = count - whole;
  const auto read = [](Operand side, Size at, auto n) {
    return side.single ? Splat(*side.data) : Load(side.data + at, n);
  };
  WithBinary(kind, [&](const auto& f) {
    for (Size i = 0; i < whole; i += kLanes) {
      Store(y + i, f(read(left, i, kLanes), read(right, i, kLanes)));
    }
  });
  if (rest == 0) return;
  const Vec a = read(left, whole, rest), b = read(right, whole, rest);
  Store(y + whole, WithBinary(kind, [&](const auto& f) { return f(a, b); }), rest);
}

}  // namespace compressproj::COMPRESSPROJ_ISA
