// Moves weights between a masked matrix, which is stored in full, and the entries of its pattern.
#pragma once

#include "sparse/pattern.h"

namespace compressproj::COMPRESSPROJ_ISA {

// A *slab* is the grid columns that one task walks together. It has at most this many.
constexpr Size kSlab = 256;

// Walks each slab row by row, which is the order of the matrix's memory. For each entry, it calls
// f(offset among the entries' weights, place in the matrix, number of weights inside the matrix).
// The rows that come next are prefetched from `ahead`, but of wide blocks only those that are kept.
template <typename F>
inline void ForEachEntry(Team& team, const Pattern& pattern, const float* ahead, const F& f) {
  const Matrix& matrix = pattern.matrix;
  const Size units = matrix.units(), group_columns = matrix.group_columns();
  const Size width = matrix.width, words = matrix.words(), slab = width < 4 ? kSlab : kSlab / 4;
  const Size slabs = CeilDiv(matrix.grid_columns(), slab);
  // A matrix of few columns is cut across too, so that every thread has work.
  const Spans rows{matrix.grid_rows(),
                   std::min(CeilDiv(matrix.grid_rows(), 256), CeilDiv(4 * team.size(), slabs))};
  team.For(slabs * rows.count, [&](Size task, int) {
    const Size first = task % slabs * slab, columns = std::min(slab, matrix.grid_columns() - first);
    const Size first_row = rows.begin(task / slabs), last_row = rows.begin(task / slabs + 1);
    Size offsets[kSlab], features[kSlab + 1];
    for (Size c = 0; c <= columns; ++c) {
      const Size column = first + c;
      features[c] = column / group_columns * units + column % group_columns * width;
      if (c == columns) break;
      const Strip all = pattern.column(column);
      const auto* start =
          std::lower_bound(all.rows, all.rows + all.count, first_row * matrix.height);
      offsets[c] = all.offset + (start - all.rows) * width;
    }
    const auto for_kept = [&](Size row, const auto& use) {
      const std::int32_t* mask = matrix.index + row * words + first / 32;
      for (Size base = 0; base < columns; base += 64) {
        std::uint64_t bits = static_cast<std::uint32_t>(mask[base / 32]);
        if (columns - base > 32) bits |= static_cast<std::uint64_t>(mask[base / 32 + 1]) << 32;
        if (columns - base < 64) bits &= (std::uint64_t{1} << (columns - base)) - 1;
        for (; bits; bits &= bits - 1) use(base + __builtin_ctzll(bits));
      }
    };
    const Size rows_ahead = CeilDiv(8, matrix.height),
               gap = rows_ahead * matrix.height * matrix.outputs;
    for (Size row = first_row, input = row * matrix.height; row < last_row; ++row) {
      for (Size i = 0; i < matrix.height; ++i, ++input) {
        const bool inside = input < matrix.inputs;
        const Size place = inside ? input * matrix.outputs : 0;
        if (width < kLine) {
          for (Size j = features[0]; j < features[columns]; j += kLine)
            Prefetch(ahead, place + gap + j);
        } else if (row + rows_ahead < last_row) {
          for_kept(row + rows_ahead, [&](Size c) { Prefetch(ahead, place + gap + features[c]); });
        }
        for_kept(row, [&](Size c) {
          f(offsets[c], place + features[c], inside ? features[c + 1] - features[c] : 0);
          offsets[c] += width;
        });
      }
    }
  });
}

// Returns the weights as [entry][width]. A sparse matrix holds them so already.
inline const float* EntryWeights(Workspace& workspace, const Pattern& pattern) {
  const Matrix& matrix = pattern.matrix;
  if (matrix.kind == Kind::kSparse) return matrix.values;
  const Size width = matrix.width;
  float* values = workspace.Allocate<float>(pattern.entries() * width);
  const float* full = matrix.values;
  ForEachEntry(workspace.team, pattern, full, [=](Size offset, Size place, Size count) {
    if (width == 1) return void(values[offset] = count ? full[place] : 0);
    for (Size j = 0; j < width; j += kLanes) {
      Store(values + offset + j, Load(full + place + j, count - j), width - j);
    }
  });
  return values;
}

// Writes [entry][width] into a full matrix, and leaves its other places as they are.
inline void SpreadEntries(Team& team, const Pattern& pattern, const float* values, float* full) {
  ForEachEntry(team, pattern, full, [=](Size offset, Size place, Size count) {
    if (count == 1) return void(full[place] = values[offset]);
    for (Size j = 0; j < count; j += kLanes) {
      Store(full + place + j, Load(values + offset + j, count - j), count - j);
    }
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
