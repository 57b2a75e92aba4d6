// A count of steps in a state. One float would stop counting at 2²⁴, so two hold it, as digits.
#pragma once

#include "base/sizes.h"

namespace compressproj {

constexpr Size kPositionFloats = 2;
constexpr Size kPositionBase = Size{1} << 24;

// A user may assign any floats to a state. What is no digit counts as 0.
inline Size ReadPosition(const float* state) {
  const auto digit = [](float x) { return x >= 0 && x < kPositionBase ? Size(x) : 0; };
  return digit(state[0]) + digit(state[1]) * kPositionBase;
}

inline void WritePosition(Size position, float* state) {
  state[0] = position % kPositionBase;
  state[1] = position / kPositionBase;
}

}  // namespace compressproj
