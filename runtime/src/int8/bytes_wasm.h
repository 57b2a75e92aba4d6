// The operations of bytes.h for WebAssembly's 128-bit SIMD, whose only exact dot product is of
// 16-bit numbers. Such a number holds two bytes: an even one, and above it an odd one.
#pragma once

#include <wasm_simd128.h>

namespace compressproj::COMPRESSPROJ_ISA {

constexpr int kInputOffset = 0;
constexpr Size kFewestCodedWeights = kNever;
constexpr Permutation kNarrow{16, 2.6}, kWide{32, 3.4};

inline v128_t Odd(Bytes bytes) { return wasm_i16x8_shr((v128_t)bytes, 8); }
inline v128_t EvenAbove(Bytes bytes) { return wasm_i16x8_shl((v128_t)bytes, 8); }
inline v128_t Even(Bytes bytes) { return Odd((Bytes)EvenAbove(bytes)); }
inline Sums DotOfPairs(v128_t x, v128_t w) { return (Sums)wasm_i32x4_dot_i16x8(x, w); }

inline Sums Dot(Sums sums, Bytes x, Bytes w) {
  return sums + DotOfPairs(Even(x), Even(w)) + DotOfPairs(Odd(x), Odd(w));
}

// This takes one shift of the weights, and not three. With its top bit flipped, an even weight u
// reads as u + 128, so with the odd weight v it makes the number 256 v + u + 128. Where their
// inputs are a and b, the two products give
//
//   a (256 v + u + 128) + (b - 256 a) v = a u + b v + 128 a,
//
// whose last term is the excess.
#define COMPRESSPROJ_HAS_SPLIT_DOT
constexpr Splitting kSplitting{/*alignment=*/2, /*flips=*/0x80, /*of_neighbours=*/true};

inline SplitBytes Split(Bytes x) {
  return {(Bytes)Even(x), (Bytes)wasm_i16x8_sub(Odd(x), EvenAbove(x))};
}

inline Sums SplitDot(Sums sums, SplitBytes x, const std::int8_t* w) {
  return sums + DotOfPairs((v128_t)x.first, Load<v128_t>(w)) +
         DotOfPairs((v128_t)x.second, Odd(Load<Bytes>(w)));
}

inline Sums AddExcess(Sums sums, SplitBytes x) {
  return sums + DotOfPairs((v128_t)x.first, wasm_i16x8_splat(128));
}

// A swizzle picks among 16 bytes, and gives 0 for any other place.
template <int W>
inline Bytes Permute(const std::int8_t* window, Bytes places) {
  Bytes picked = (Bytes)wasm_i8x16_swizzle(Load<v128_t>(window), (v128_t)places);
  if constexpr (W > 16) picked |= Permute<W - 16>(window + 16, places - 16);
  return picked;
}

inline Bytes Decode(Bytes entries, Bytes codes) {
  return (Bytes)wasm_i8x16_swizzle((v128_t)entries, (v128_t)(codes & 15));
}

}  // namespace compressproj::COMPRESSPROJ_ISA
