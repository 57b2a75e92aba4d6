// Layer normalisation of one gate of the recurrent product, in one row:
//
//   standard = (product - mean) · scale        scale = 1 / √(variance + ε)
#pragma once

#include <cmath>

#include "cells/step.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Returns the mean of term(first, count) over [0, units). The lanes past `count` are left out.
template <typename Term>
inline float MeanOf(Size units, const Term& term) {
  Vec sum{};
  ForVectors(0, units, [&](Size u, auto n) {
    sum += n < kLanes ? Keep(term(u, n), (1u << n) - 1) : term(u, n);
  });
  return SumEach<1>(&sum)[0] / units;
}

// Replaces `product` by standard · gain, and returns the scale.
[[gnu::flatten]] inline float Normalize(float* product, const float* gain, float epsilon,
                                        Size units, float* standard) {
  const float mean = MeanOf(units, [&](Size u, auto n) { return Load(product + u, n); });
  const auto centred = [&](Size u, auto n) { return Load(product + u, n) - mean; };
  const float variance =
      MeanOf(units, [&](Size u, auto n) { return centred(u, n) * centred(u, n); });
  const float scale = 1 / std::sqrt(variance + epsilon);
  ForVectors(0, units, [&](Size u, auto n) {
    const Vec own = centred(u, n) * scale;
    Store(standard + u, own, n);
    Store(product + u, own * Load(gain + u, n), n);
  });
  return scale;
}

// Writes the gradient of the product, and adds to that of the gain. `dproduct` may be `standard`.
[[gnu::flatten]] inline void NormalizeGradient(const float* dz, const float* gain,
                                               const float* standard, float scale, Size units,
                                               float* dproduct, float* dgain) {
  const auto dstandard = [&](Size u, auto n) { return Load(dz + u, n) * Load(gain + u, n); };
  const float mean = MeanOf(units, dstandard);
  const float along =
      MeanOf(units, [&](Size u, auto n) { return dstandard(u, n) * Load(standard + u, n); });
  ForVectors(0, units, [&](Size u, auto n) {
    const Vec own = Load(standard + u, n);
    Add(dgain + u, Load(dz + u, n) * own, n);
    Store(dproduct + u, (dstandard(u, n) - mean - own * along) * scale, n);
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
