// A vector of bytes, four in each lane, and the operations that differ among instruction sets:
//
//   Dot(sums, x, w)             adds to each lane the four products of its bytes
//   Permute<W>(window, places)  gives byte i the byte places[i] of the W at `window`
//   Decode(entries, codes)      gives each byte the entry that its low four bits name. `entries`
//                               has the same 16 again and again
//
// Each of the files below defines those, kInputOffset, kFewestCodedWeights, and two permutes to
// choose from. One also has a SplitDot, which is faster for dense matrices.
#pragma once

#include "base/vec.h"
#include "int8/kernels.h"

namespace compressproj::COMPRESSPROJ_ISA {

typedef std::int8_t Bytes __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Sums __attribute__((vector_size(4 * kLanes)));

// The costs are those of Int8Kernel. They lie between a kernel's time for one row and for many.
struct Permutation {
  int window;
  double cost;
};

// Four bytes, in every lane.
inline Bytes InEveryLane(const void* four) { return (Bytes)(Load<std::int32_t>(four) + Sums{}); }

}  // namespace compressproj::COMPRESSPROJ_ISA

#if defined(COMPRESSPROJ_PLAIN_BYTES)
#include "int8/bytes_plain.h"
#elif defined(__AVX512F__)
#include "int8/bytes_avx512.h"
#elif defined(__AVX2__)
#include "int8/bytes_avx2.h"
#else
#include "int8/bytes_neon.h"
#endif

namespace compressproj::COMPRESSPROJ_ISA {

#if defined(COMPRESSPROJ_HAS_SPLIT_DOT)
constexpr bool kHasSplitDot = true;
#else
constexpr bool kHasSplitDot = false;
Sums SplitDot(Sums sums, Bytes magnitudes, Bytes signs,
              const std::int8_t* w);  // It is never called.
#endif

}  // namespace compressproj::COMPRESSPROJ_ISA
