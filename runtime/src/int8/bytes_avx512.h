// The operations of bytes.h for AVX-512, with or without VNNI and VBMI.
#pragma once

namespace compressproj::COMPRESSPROJ_ISA {

#if defined(__AVX512VNNI__)
constexpr int kInputOffset = 128;
constexpr Size kFewestCodedWeights = 0;

inline Sums Dot(Sums sums, Bytes x, Bytes w) {
  return (Sums)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)x, (__m512i)w);
}
#else
constexpr int kInputOffset = 0;
constexpr Size kFewestCodedWeights = 1 << 19;

// |x| times w with the sign of x. Two such products fit in 16 bits, so nothing saturates.
inline Sums Dot(Sums sums, Bytes x, Bytes w) {
  const __mmask64 negative = _mm512_movepi8_mask((__m512i)x);
  const __m512i signed_w = _mm512_mask_mov_epi8((__m512i)w, negative, (__m512i)-w);
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)x), signed_w);
  return sums + (Sums)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}
#endif

// The intrinsics with a full mask compile to those without one, on which GCC 12 warns falsely.
#if defined(__AVX512VBMI__)
constexpr Permutation kNarrow{64, 2.8}, kWide{128, 3.2};

template <int W>
inline Bytes Permute(const std::int8_t* window, Bytes places) {
  const auto low = Load<__m512i>(window);
  if constexpr (W == 64) return (Bytes)_mm512_maskz_permutexvar_epi8(~0ull, (__m512i)places, low);
  return (Bytes)_mm512_permutex2var_epi8(low, (__m512i)places, Load<__m512i>(window + 64));
}

inline Bytes Decode(Bytes entries, Bytes codes) {
  return (Bytes)_mm512_maskz_permutexvar_epi8(~0ull, (__m512i)codes, (__m512i)entries);
}
#else
constexpr Permutation kNarrow{32, 2.8}, kWide{64, 3.8};

// A shuffle picks among 16 bytes. Each further 16 replace the bytes whose places reach them.
template <int W>
inline Bytes Permute(const std::int8_t* window, Bytes places) {
  const auto sixteen = [&](int first) {
    return _mm512_maskz_broadcast_i32x4(0xffff, Load<__m128i>(window + first));
  };
  __m512i picked = _mm512_shuffle_epi8(sixteen(0), (__m512i)places);
  Unroll<W / 16 - 1>([&](auto i) {
    const int first = 16 * (i + 1);
    const __mmask64 reached = _mm512_cmpge_epu8_mask((__m512i)places, _mm512_set1_epi8(first));
    picked = _mm512_mask_shuffle_epi8(picked, reached, sixteen(first), (__m512i)places);
  });
  return (Bytes)picked;
}

inline Bytes Decode(Bytes entries, Bytes codes) {
  return (Bytes)_mm512_shuffle_epi8((__m512i)entries, (__m512i)(codes & 15));
}
#endif

}  // namespace compressproj::COMPRESSPROJ_ISA
