// The sigmoid and tanh of a cell, as fractions, so that a product of two takes one division.
//
// Once a matrix is sparse and in int8, these take as long as its product. So they make do with a
// shorter series than cells/activations.h, and are right to a few parts in ten million.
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

// The two functions of a cell. With kUsual they are known to be a sigmoid and tanh.
template <bool kUsual>
struct Gates {
  static Fraction Gate(const Function& function, Vec x) {
    return kUsual ? SigmoidFraction(x) : Fraction{Apply(function, x), Splat(1)};
  }

  static Fraction Squash(const Function& function, Vec x) {
    return kUsual ? TanhFraction(x) : Fraction{Apply(function, x), Splat(1)};
  }
};

// Calls f(gates), with the Gates that suit the functions.
template <typename F>
inline void WithGates(const Function& gate, const Function& update, const Function& squash,
                      const F& f) {
  const bool usual =
      gate.kind == Unary::kSigmoid && update.kind == Unary::kTanh && squash.kind == Unary::kTanh;
  usual ? f(Gates<true>{}) : f(Gates<false>{});
}

}  // namespace compressproj::COMPRESSPROJ_ISA
