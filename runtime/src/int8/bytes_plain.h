// The operations of bytes.h as plain loops, which any processor runs.
#pragma once

namespace compressproj::COMPRESSPROJ_ISA {

constexpr int kInputOffset = 0;
constexpr Size kFewestCodedWeights = kNever;
constexpr Permutation kNarrow{32, 2}, kWide{kWidestWindow, 2};

inline Sums Dot(Sums sums, Bytes x, Bytes w) {
  for (int i = 0; i < 4 * kLanes; ++i) sums[i / 4] += x[i] * w[i];
  return sums;
}

template <int W>
inline Bytes Permute(const std::int8_t* window, Bytes places) {
  Bytes picked;
  for (int i = 0; i < 4 * kLanes; ++i) picked[i] = window[std::uint8_t(places[i])];
  return picked;
}

inline Bytes Decode(Bytes entries, Bytes codes) {
  for (int i = 0; i < 4 * kLanes; ++i) codes[i] = entries[codes[i] & 15];
  return codes;
}

}  // namespace compressproj::COMPRESSPROJ_ISA
