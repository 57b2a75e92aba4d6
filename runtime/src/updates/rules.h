// What each rule does to one vector of weights and of their slots.
#pragma once

#include <cmath>

#include "cells/activations.h"
#include "updates/update.h"

namespace compressproj::COMPRESSPROJ_ISA {

inline Vec SquareRoot(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
}

inline Vec Clipped(const UpdateNumbers& numbers, Vec g) {
  return numbers.clip > 0 ? Clip(g * numbers.scale, numbers.clip) : g * numbers.scale;
}

// Returns the new weights, for a gradient that has been clipped. kSlots is the number of slots that
// are given.
template <Rule kRule, int kSlots>
inline Vec Stepped(const UpdateNumbers& numbers, Vec w, Vec g, Vec square,
                   Vec (&slots)[kMostSlots]) {
  const auto [scale, clip, decay, rate, momentum, forgetting, epsilon] = numbers;
  w -= w * decay;
  if constexpr (kRule == Rule::kAdam) {
    auto& [mean, velocity, largest] = slots;
    mean += (g - mean) * momentum;
    velocity += (square - velocity) * forgetting;
    if (kSlots == 3) largest = largest > velocity ? largest : velocity;
    return w - mean * rate / (SquareRoot(kSlots == 3 ? largest : velocity) + epsilon);
  } else if constexpr (kRule == Rule::kSgd || kRule == Rule::kNesterov) {
    if (kSlots == 0) return w - g * rate;
    slots[0] = slots[0] * momentum - g * rate;
    return w + (kRule == Rule::kNesterov ? slots[0] * momentum - g * rate : slots[0]);
  } else {
    constexpr int kMeans = kRule == Rule::kCenteredRmsprop ? 2 : 1;
    slots[0] += (square - slots[0]) * forgetting;
    if (kMeans == 2) slots[1] += (g - slots[1]) * forgetting;
    const Vec variance = kMeans == 2 ? slots[0] - slots[1] * slots[1] : slots[0];
    const Vec step = rate * g / SquareRoot(variance + epsilon);
    if (kSlots == kMeans) return w - step;
    slots[kMeans] = slots[kMeans] * momentum + step;
    return w - slots[kMeans];
  }
}

}  // namespace compressproj::COMPRESSPROJ_ISA
