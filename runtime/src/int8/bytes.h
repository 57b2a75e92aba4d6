// A vector of bytes, four in each lane, and the operations that differ among instruction sets:
//
//   Dot(sums, x, w)             adds to each lane the four products of its bytes
//   Permute<W>(window, places)  gives byte i the byte places[i] of the W at `window`
//   Decode(entries, codes)      gives each byte the entry that its low four bits name. `entries`
//                               has the same 16 again and again
//
// Each of the files below defines those, kInputOffset, kFewestCodedWeights, and two permutes to
// choose from. Some have a faster product, for inputs that were *split* into two halves beforehand:
//
//   Split(x)                    gives the halves
//   SplitDot(sums, halves, w)   is Dot, but also adds an *excess*, whatever the weights are
//   AddExcess(sums, halves)     adds that excess alone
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

struct SplitBytes {
  Bytes first, second;
};

// What SplitDot needs, and whether it pays for kNeighbours, where each panel has its own excess.
struct Splitting {
  int alignment;       // As in FetchShape.
  std::uint8_t flips;  // As in Int8Kernel.
  bool of_neighbours;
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
#elif defined(__wasm__)
#include "int8/bytes_wasm.h"
#else
#include "int8/bytes_neon.h"
#endif

namespace compressproj::COMPRESSPROJ_ISA {

#if defined(COMPRESSPROJ_HAS_SPLIT_DOT)
constexpr bool kHasSplitDot = true;
#else
constexpr bool kHasSplitDot = false;
constexpr Splitting kSplitting{};
// These are never called.
SplitBytes Split(Bytes);
Sums SplitDot(Sums, SplitBytes, const std::int8_t*);
Sums AddExcess(Sums, SplitBytes);
#endif

}  // namespace compressproj::COMPRESSPROJ_ISA
