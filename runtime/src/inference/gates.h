// The sigmoid and tanh of a cell, as fractions, so that a product of two takes one division.
//
// Once a matrix is sparse and in int8, these take as long as its product. So they make do with a
// shorter series than cells/activations.h, and are right to a few parts in ten million. The *quick*
// ones, for cells in int8, are right to one part in ten thousand. That is a part of the result, and
// for a sigmoid also of its distance from 1. So a closed gate lets nothing in, and an open one
// forgets nothing, however long a stream is.
#pragma once

#include "inference/functions.h"

namespace compressproj::COMPRESSPROJ_ISA {

struct Fraction {
  Vec above, below;

  Vec value() const { return above / below; }
  Vec Times(Fraction other) const { return above * other.above / (below * other.below); }
};

// The compiler makes four instructions of Clip. These hand on a NaN in their second operand.
inline Vec QuickClip(Vec x, float limit) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, Splat(-limit), _mm512_maskz_min_ps(0xffff, Splat(limit), x));
#elif defined(__AVX2__)
  return _mm256_max_ps(Splat(-limit), _mm256_min_ps(Splat(limit), x));
#else
  return Clip(x, limit);
#endif
}

// 2^(rate x) = power (1 + rest × series), where `rest` lies between -1/2 and 1/2.
struct PowerOfTwo {
  Vec power, rest, series;
};

// x is held within ±limit, so that no product of two denominators overflows. NaN stays NaN.
inline PowerOfTwo Split(Vec x, float rate, float limit) {
  constexpr float kRounder = 0x1.8p23f + 127;  // It leaves a float's exponent in the low bits.
  x = QuickClip(x, limit);
  const Vec shifted = x * rate + kRounder, r = x * rate - (shifted - kRounder);
  Vec series = r * 0.00133240048f + 0.00966620445f;
  series = series * r + 0.0555052385f;
  series = series * r + 0.240223527f;
  return {(Vec)((Bits)shifted << 23), r, series * r + 0.693147123f};
}

constexpr float kLog2E = 1.44269504f;

inline Fraction SigmoidFraction(Vec x) {
  const auto [power, rest, series] = Split(x, -kLog2E, 64);
  return {Splat(1), power * (rest * series + 1.0f) + 1.0f};
}

// e = exp(2 x) - 1 keeps its precision near 0.
inline Fraction TanhFraction(Vec x) {
  const auto [power, rest, series] = Split(x, 2 * kLog2E, 10);
  const Vec e = power * (rest * series) + (power - 1.0f);
  return {e, e + 2.0f};
}

inline Fraction QuickSigmoidFraction(Vec x) {
#if defined(__AVX512F__)
  const Vec exponent = x * -kLog2E;  // An overflow of the power gives 0, which is right.
  const Vec r = _mm512_maskz_reduce_ps(0xffff, exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Vec series = ((r * 0.07707884f + 0.22763207f) * r + 0.69511983f) * r + 1.0f;
  return {Splat(1), _mm512_maskz_scalef_ps(0xffff, series, exponent) + 1.0f};
#else
  const auto [power, r, unused] = Split(x, -kLog2E, 64);
  const Vec series = ((r * 0.05500908f + 0.24221492f) * r + 0.69328335f) * r + 1.0f;
  return {Splat(1), power * series + 1.0f};
#endif
}

inline Fraction QuickTanhFraction(Vec x) {
  x = QuickClip(x, 5);
  const Vec square = x * x;
  return {((square * 0.000677805396f + 0.10273295f) * square + 1.0f) * x,
          (square * 0.0129029365f + 0.435844794f) * square + 1.0f};
}

// The two functions of a cell, where they are known.
template <Fraction (*kGate)(Vec), Fraction (*kSquash)(Vec)>
struct KnownGates {
  static Fraction Gate(const Function&, Vec x) { return kGate(x); }
  static Fraction Squash(const Function&, Vec x) { return kSquash(x); }
};

struct AnyGates {
  static Fraction Gate(const Function& function, Vec x) { return {Apply(function, x), Splat(1)}; }
  static Fraction Squash(const Function& function, Vec x) { return Gate(function, x); }
};

// Calls f(gates), with the gates that suit the functions.
template <typename F>
inline void WithGates(const Function& gate, const Function& update, const Function& squash,
                      const F& f) {
  const auto are = [&](Unary sigmoid, Unary tanh) {
    return gate.kind == sigmoid && update.kind == tanh && squash.kind == tanh;
  };
  if (are(Unary::kQuickSigmoid, Unary::kQuickTanh)) {
    return f(KnownGates<QuickSigmoidFraction, QuickTanhFraction>{});
  }
  if (are(Unary::kSigmoid, Unary::kTanh)) return f(KnownGates<SigmoidFraction, TanhFraction>{});
  f(AnyGates{});
}

}  // namespace compressproj::COMPRESSPROJ_ISA
