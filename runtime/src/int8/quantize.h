// Turns a row of floats into bytes and a scale.
#pragma once

#include "int8/bytes.h"

namespace compressproj::COMPRESSPROJ_ISA {

template <int D = kLanes / 2>
inline std::int32_t LargestLane(Sums v) {
  if constexpr (D == 0) {
    return v[0];
  } else {
    const Sums even = (Sums)Interleave<D, false>((Vec)v, (Vec)v);
    const Sums odd = (Sums)Interleave<D, true>((Vec)v, (Vec)v);
    return LargestLane<D / 2>(even > odd ? even : odd);
  }
}

// Writes the lowest byte of each lane.
inline void StoreLowBytes(std::int8_t* to, Vec v) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)v);
#elif defined(__AVX2__)
  const __m256i fours = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  const __m256i bytes = _mm256_permutevar8x32_epi32(fours, _mm256_set1_epi64x(4ll << 32));
#else
  typedef std::int8_t Narrow __attribute__((vector_size(kLanes)));
  const Narrow bytes = __builtin_convertvector((Sums)v, Narrow);
#endif
  std::memcpy(to, &bytes, kLanes);
}

[[gnu::flatten]] inline float Quantize(const float* x, Size count, std::int8_t* bytes,
                                       std::int8_t* second) {
  // As whole numbers, the bits of magnitudes keep their order, with infinity and NaN at the top.
  constexpr std::int32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000;
  constexpr float kSmallest = 0x1p-100f;  // Its scale, and the inverse of that, are normal floats.
  Sums tops = (Sums)Splat(kSmallest);
  ForVectors(0, count, [&](Size i, auto n) {
    const Sums bits = (Sums)Load(x + i, n) & kMagnitude;
    tops = bits > tops ? bits : tops;
  });
  const std::int32_t top = LargestLane(tops);
  if (top >= kInfinity) {
    std::memset(bytes, kInputOffset, count);
    if (second) std::memset(second, 0, count);
    return __builtin_nanf("");
  }
  // Adding kRounder leaves the nearest whole number in the low bits. The build does not fuse this
  // multiplication and addition, since only some processors could.
  constexpr float kRounder = 0x1.8p23f + kInputOffset;
  const float largest = Load<float>(&top), factor = 127 / largest;
  ForVectors(0, count,
             [&](Size i, auto n) { StoreLowBytes(bytes + i, Load(x + i, n) * factor + kRounder); });
  if constexpr (kHasSplitDot) {
    for (Size i = 0; second && i < count; i += sizeof(Bytes)) {
      const SplitBytes halves = Split(Load<Bytes>(bytes + i));
      std::memcpy(bytes + i, &halves.first, sizeof(Bytes));
      std::memcpy(second + i, &halves.second, sizeof(Bytes));
    }
  }
  return largest / 127;
}

}  // namespace compressproj::COMPRESSPROJ_ISA
