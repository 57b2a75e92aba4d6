// Walks the weights of a sparse or a masked matrix whose blocks are 1 × 1, some columns at a time.
#pragma once

#include "base/matrix.h"
#include "base/vec.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Calls f(row, first column, bits) for the mask of the columns [begin, end), 64 bits at a time.
template <typename F>
inline void ForMaskBits(const Matrix& matrix, Size begin, Size end, const F& f) {
  const Size words = matrix.words();
  for (Size row = 0; row < matrix.inputs; ++row) {
    const auto* mask = reinterpret_cast<const std::uint32_t*>(matrix.index) + row * words;
    for (Size word = begin / 32, first = word * 32; first < end; word += 2, first += 64) {
      std::uint64_t bits = mask[word];
      if (word + 1 < words) bits |= std::uint64_t{mask[word + 1]} << 32;
      if (first < begin) bits &= ~std::uint64_t{0} << (begin - first);
      if (end - first < 64) bits &= (std::uint64_t{1} << (end - first)) - 1;
      f(row, first, bits);
    }
  }
}

inline Size CountSingles(const Matrix& matrix, Size begin, Size end) {
  if (matrix.kind == Kind::kSparse) return matrix.starts[end] - matrix.starts[begin];
  Size count = 0;
  ForMaskBits(matrix, begin, end,
              [&](Size, Size, std::uint64_t bits) { count += __builtin_popcountll(bits); });
  return count;
}

// A weight's row, and its column counted from the first of those that were asked for.
struct Single {
  std::uint32_t row, column;
};

// Lists the weights of the columns [begin, end) in the order in which they are stored. It may write
// up to kSinglesAhead more. Returns false if a row lies outside the matrix.
constexpr int kSinglesAhead = 8;

inline bool ListSingles(const Matrix& matrix, Size begin, Size end, Single* next) {
  if (matrix.kind == Kind::kSparse) {
    std::uint32_t largest = 0;
    for (Size column = begin; column < end; ++column) {
      for (Size k = matrix.starts[column], last = matrix.starts[column + 1]; k < last; ++k) {
        *next = {std::uint32_t(matrix.index[k]), std::uint32_t(column - begin)};
        largest = std::max(largest, next++->row);
      }
    }
    return largest < matrix.inputs;
  }
  // A fixed number of bits is taken at a time, set or not, since a branch on each is mispredicted.
  ForMaskBits(matrix, begin, end, [&](Size row, Size first, std::uint64_t bits) {
    Single* to = next;
    next += __builtin_popcountll(bits);
    for (; bits; to += kSinglesAhead) {
      Unroll<kSinglesAhead>([&](auto i) {
        const Size bit = __builtin_ctzll(bits | std::uint64_t{1} << 63);
        to[i] = {std::uint32_t(row), std::uint32_t(first - begin + bit)};
        bits &= bits - 1;
      });
    }
  });
  return true;
}

}  // namespace compressproj::COMPRESSPROJ_ISA
