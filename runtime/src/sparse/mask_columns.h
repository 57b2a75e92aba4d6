// Turns a mask, whose bits go along the grid's rows, into a list of the kept rows of each column.
#pragma once

#include <numeric>

#include "base/matrix.h"
#include "base/vec.h"
#include "base/workspace.h"

namespace compressproj::COMPRESSPROJ_ISA {

// These are the `starts` and the `index` that the matrix would have as kSparse.
struct MaskColumns {
  const std::int32_t *starts, *rows;
};

// Transposes 64 rows of one word of the mask: two 32 × 32 squares of bits, side by side.
inline void Flip(const Matrix& matrix, Size first_row, Size word, std::uint64_t (&bits)[32]) {
  const Size rows = matrix.grid_rows(), words = matrix.words();
  const auto read = [&](Size row) -> std::uint64_t {
    return row < rows ? static_cast<std::uint32_t>(matrix.index[row * words + word]) : 0;
  };
  for (int i = 0; i < 32; ++i) bits[i] = read(first_row + i) | read(first_row + 32 + i) << 32;
  std::uint64_t low = 0x0000ffff0000ffff;
  for (int d = 16; d > 0; d /= 2, low ^= low << d) {
    for (int i = 0; i < 32; i = (i + d + 1) & ~d) {
      const std::uint64_t differing = ((bits[i] >> d) ^ bits[i + d]) & low;
      bits[i] ^= differing << d;
      bits[i + d] ^= differing;
    }
  }
}

inline MaskColumns ListMask(Workspace& workspace, const Matrix& matrix) {
  const Size columns = matrix.grid_columns(), words = matrix.words();
  const Size spans = CeilDiv(matrix.grid_rows(), 64);  // 64 rows fill one flipped word.
  auto* flipped = workspace.Allocate<std::uint64_t>(words * 32 * spans);  // [column][span]
  auto* starts = workspace.Allocate<std::int32_t>(32 * words + 1);
  workspace.team.For(words, [&](Size word, int) {
    std::int32_t* counts = starts + 1 + 32 * word;
    std::fill_n(counts, 32, 0);
    for (Size span = 0; span < spans; ++span) {
      std::uint64_t bits[32];
      Flip(matrix, 64 * span, word, bits);
      for (int j = 0; j < 32; ++j) {
        flipped[(32 * word + j) * spans + span] = bits[j];
        counts[j] += __builtin_popcountll(bits[j]);
      }
    }
  });
  starts[0] = 0;
  std::partial_sum(starts, starts + columns + 1, starts);
  auto* rows = workspace.Allocate<std::int32_t>(starts[columns]);
  workspace.team.For(words, [&](Size word, int) {
    for (Size column = 32 * word; column < std::min(columns, 32 * word + 32); ++column) {
      std::int32_t* next = rows + starts[column];
      for (Size span = 0; span < spans; ++span) {
        for (std::uint64_t bits = flipped[column * spans + span]; bits; bits &= bits - 1) {
          *next++ = 64 * span + __builtin_ctzll(bits);
        }
      }
    }
  });
  return {starts, rows};
}

}  // namespace compressproj::COMPRESSPROJ_ISA
