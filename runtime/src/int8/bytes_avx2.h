// The operations of bytes.h for AVX2, with or without AVX-VNNI.
#pragma once

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kFewestCodedWeights = kNever;  // Codes gain nothing with VNNI, and lose without it.

#if defined(__AVXVNNI__)
constexpr int kInputOffset = 128;
constexpr Permutation kNarrow{16, 2.6}, kWide{32, 3.4};

inline Sums Dot(Sums sums, Bytes x, Bytes w) {
  return (Sums)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)x, (__m256i)w);
}
#else
constexpr int kInputOffset = 0;
constexpr Permutation kNarrow{16, 2}, kWide{32, 2.5};

// |x| times w with the sign of x. Two such products fit in 16 bits, so nothing saturates.
// Widening both sides to 16 bits is exact too, and no faster.
inline Sums Dot(Sums sums, Bytes x, Bytes w) {
  const __m256i signed_w = _mm256_sign_epi8((__m256i)w, (__m256i)x);
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)x), signed_w);
  return sums + (Sums)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

// The absolute value and the sign above take turns on the multipliers' ports, and an xor does not.
// It makes -w - 1 of w, so the sums gain an excess: what they are for weights of 0.
#define COMPRESSPROJ_HAS_SPLIT_DOT
constexpr Splitting kSplitting{/*alignment=*/1, /*flips=*/0, /*of_neighbours=*/false};

// The magnitudes, and -1 or 0 for the signs.
inline SplitBytes Split(Bytes x) { return {x < 0 ? -x : x, (Bytes)(x < 0)}; }

inline Sums SplitDot(Sums sums, SplitBytes x, const std::int8_t* w) {
  Bytes terms;  // Written out, since GCC would keep w in a register, and spill the sums for it.
  asm("vpxor %[w], %[signs], %[terms]\n"
      "vpmaddubsw %[terms], %[magnitudes], %[terms]\n"
      "vpmaddwd %[terms], %[ones], %[terms]\n"
      "vpaddd %[terms], %[sums], %[sums]"
      : [sums] "+x"(sums), [terms] "=&x"(terms)
      : [w] "m"(*reinterpret_cast<const std::int8_t (*)[sizeof(Bytes)]>(w)), [signs] "x"(x.second),
        [magnitudes] "x"(x.first), [ones] "x"(_mm256_set1_epi16(1)));
  return sums;
}

inline Sums AddExcess(Sums sums, SplitBytes x) {
  static constexpr std::int8_t kZeros[sizeof(Bytes)] = {};
  return SplitDot(sums, x, kZeros);
}
#endif

// A shuffle picks among 16 bytes by a place's low four bits, or gives 0 if its top bit is set.
template <int W>
inline Bytes Permute(const std::int8_t* window, Bytes places) {
  const auto pick = [&](int first, Bytes from) {
    const __m256i bytes = _mm256_broadcastsi128_si256(Load<__m128i>(window + first));
    return (Bytes)_mm256_shuffle_epi8(bytes, (__m256i)from);
  };
  if constexpr (W == 16) return pick(0, places);
  const Bytes high = places - 16;
  return pick(0, high ^ -128) | pick(16, high);
}

inline Bytes Decode(Bytes entries, Bytes codes) {
  return (Bytes)_mm256_shuffle_epi8((__m256i)entries, (__m256i)(codes & 15));
}

}  // namespace compressproj::COMPRESSPROJ_ISA
