// Functions that read a whole array before they write any of it.
#pragma once

#include "inference/functions.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Combines the lanes, in halves.
template <int D = kLanes / 2, typename Combine>
inline float FoldLanes(Vec v, const Combine& combine) {
  if constexpr (D == 0) {
    return v[0];
  } else {
    return FoldLanes<D / 2>(combine(Interleave<D, false>(v, v), Interleave<D, true>(v, v)),
                            combine);
  }
}

// Combines term(x) over an array. `neutral` stands in for the terms past its end.
template <typename Combine, typename Term>
inline float Fold(const float* x, Size count, float neutral, const Combine& combine,
                  const Term& term) {
  constexpr int kTurns = 4;  // With a single total, each vector would wait for the one before it.
  const Size most = count / (kTurns * kLanes) * (kTurns * kLanes);
  Vec totals[kTurns];
  std::fill_n(totals, kTurns, Splat(neutral));
  for (Size i = 0; i < most; i += kTurns * kLanes) {
    Unroll<kTurns>([&](auto t) { totals[t] = combine(totals[t], term(Load(x + i + t * kLanes))); });
  }
  Vec total = combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]));
  ForVectors(most, count, [&](Size i, auto n) {
    Vec terms = term(Load(x + i, n));
    for (Size lane = n; lane < kLanes; ++lane) terms[lane] = neutral;
    total = combine(total, terms);
  });
  return FoldLanes(total, combine);
}

// A long array is added up in halves, so the error grows only with the logarithm of its length.
template <typename Term>
inline float Sum(const float* x, Size count, const Term& term) {
  if (count <= kMostPlainTerms * kLanes)
    return Fold(x, count, 0, [](Vec a, Vec b) { return a + b; }, term);
  const Size half = RoundUp(count / 2, kLanes);
  return Sum(x, half, term) + Sum(x + half, count - half, term);
}

// Kahan's summation. A sum that is not finite has no remainder.
inline void Accumulate(const float* x, float* sums, float* remainders, Size count) {
  ForVectors(0, count, [&](Size i, auto n) {
    const Vec old = Load(sums + i, n), term = Load(x + i, n) + Load(remainders + i, n);
    const Vec sum = old + term;
    Store(sums + i, sum, n);
    Store(remainders + i, Abs(sum) < INFINITY ? term - (sum - old) : Vec{}, n);
  });
}

inline void AddTaps(In x, const float* weights, Size taps, Size count, float* y) {
  constexpr int kWide = 4;  // The vectors that go together.
  const Size most = count / (kWide * kLanes) * (kWide * kLanes);
  for (Size i = 0; i < most; i += kWide * kLanes) {
    Vec sums[kWide] = {};
    for (Size tap = 0; tap < taps; ++tap) {
      const float *const from = x[tap] + i, *const by = weights + tap * count + i;
      Unroll<kWide>([&](auto v) { sums[v] += Load(from + v * kLanes) * Load(by + v * kLanes); });
    }
    Unroll<kWide>([&](auto v) { Add(y + i + v * kLanes, sums[v], kLanes); });
  }
  ForVectors(most, count, [&](Size i, auto n) {
    Vec sum{};
    for (Size tap = 0; tap < taps; ++tap) {
      sum += Load(x[tap] + i, n) * Load(weights + tap * count + i, n);
    }
    Add(y + i, sum, n);
  });
}

inline float Reduce(Binary kind, const float* x, Size count) {
  const auto same = [](Vec v) { return v; };
  if (kind == Binary::kMaximum) return Fold(x, count, -INFINITY, Maximum, same);
  if (kind == Binary::kMinimum) return Fold(x, count, INFINITY, Minimum, same);
  return Sum(x, count, same);
}

inline void Normalize(const Normalization& how, const float* x, const float* gain,
                      const float* bias, float* y) {
  const Size size = how.size;
  const float mean = how.centred ? Reduce(Binary::kAdd, x, size) / size : 0;
  const float variance = Sum(x, size, [=](Vec v) { return (v - mean) * (v - mean); }) / size;
  const float scale = 1 / __builtin_sqrtf(variance + how.epsilon);
  ForVectors(0, size, [&](Size i, auto n) {
    Vec v = (Load(x + i, n) - mean) * scale;
    if (gain) v *= Load(gain + i, n);
    if (bias) v += Load(bias + i, n);
    Store(y + i, v, n);
  });
}

inline void Softmax(const float* x, float* y, Size count, bool logarithm) {
  const float largest = Reduce(Binary::kMaximum, x, count);
  if (logarithm) {
    const float log_sum = logf(Sum(x, count, [=](Vec v) { return Exp(v - largest); }));
    ForVectors(0, count,
               [&](Size i, auto n) { Store(y + i, Load(x + i, n) - largest - log_sum, n); });
    return;
  }
  ForVectors(0, count, [&](Size i, auto n) { Store(y + i, Exp(Load(x + i, n) - largest), n); });
  const float scale = 1 / Reduce(Binary::kAdd, y, count);
  ForVectors(0, count, [&](Size i, auto n) { Store(y + i, Load(y + i, n) * scale, n); });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
