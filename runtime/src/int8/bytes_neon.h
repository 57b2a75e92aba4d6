// The operations of bytes.h for NEON, with or without the dot product.
#pragma once

#include <arm_neon.h>

namespace compressproj::COMPRESSPROJ_ISA {

constexpr int kInputOffset = 0;
constexpr Size kFewestCodedWeights = kNever;  // Codes have not been timed on NEON.

#if defined(__ARM_FEATURE_DOTPROD)
constexpr Permutation kNarrow{32, 3}, kWide{64, 4.5};

inline Sums Dot(Sums sums, Bytes x, Bytes w) {
  return (Sums)vdotq_s32((int32x4_t)sums, (int8x16_t)x, (int8x16_t)w);
}
#else
constexpr Permutation kNarrow{32, 2}, kWide{64, 2.6};

// The sum of two products fits in 16 bits.
inline Sums Dot(Sums sums, Bytes x, Bytes w) {
  const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)x), vget_low_s8((int8x16_t)w));
  const int16x8_t high = vmull_high_s8((int8x16_t)x, (int8x16_t)w);
  return (Sums)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, high));
}
#endif

template <int W>
inline Bytes Permute(const std::int8_t* window, Bytes places) {
  if constexpr (W == 32) return (Bytes)vqtbl2q_s8(vld1q_s8_x2(window), (uint8x16_t)places);
  return (Bytes)vqtbl4q_s8(vld1q_s8_x4(window), (uint8x16_t)places);
}

inline Bytes Decode(Bytes entries, Bytes codes) {
  return (Bytes)vqtbl1q_s8((int8x16_t)entries, (uint8x16_t)(codes & 15));
}

}  // namespace compressproj::COMPRESSPROJ_ISA
