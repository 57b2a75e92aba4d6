// Dense products of many rows under AVX2 without VNNI. There Dot takes three instructions that only
// the multiplying ports can run. With both sides *widened* to 16 bits, two do the same work.
#pragma once

#include "int8/bytes.h"

namespace compressproj::COMPRESSPROJ_ISA {

#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__AVXVNNI__)
constexpr int kWidenedRows = 6;

// The sums of one vector of outputs, whose weights lie `gap` bytes apart from fetch to fetch. A
// vector of 16-bit weights holds only four outputs, each of which has two lanes until the end.
[[gnu::flatten, gnu::noinline]] inline void SumWidened(Rows<const std::int16_t> x,
                                                       const std::int8_t* weights, Size gap,
                                                       Size fetches, Sums (&sums)[kWidenedRows]) {
  Sums halves[kWidenedRows][2] = {};
  for (; fetches > 0; --fetches, weights += gap, x.data += kByteDepth) {
    const __m256i low = _mm256_cvtepi8_epi16(Load<__m128i>(weights));
    const __m256i high = _mm256_cvtepi8_epi16(Load<__m128i>(weights + 16));
    Unroll<kWidenedRows>([&](auto r) {
      const __m256i inputs = _mm256_set1_epi64x(Load<std::int64_t>(x[r]));
      halves[r][0] += (Sums)_mm256_madd_epi16(inputs, low);
      halves[r][1] += (Sums)_mm256_madd_epi16(inputs, high);
    });
  }
  Unroll<kWidenedRows>([&](auto r) {
    const __m256i paired = _mm256_hadd_epi32((__m256i)halves[r][0], (__m256i)halves[r][1]);
    sums[r] = (Sums)_mm256_permute4x64_epi64(paired, 0b11'01'10'00);
  });
}
#else
constexpr int kWidenedRows = 0;
#endif

}  // namespace compressproj::COMPRESSPROJ_ISA
