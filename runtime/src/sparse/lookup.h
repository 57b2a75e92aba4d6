// Some rows of a sparse matrix, as for an embedding, and their gradient. The matrix is stored by
// columns, so each column is searched for the rows; it is not read through.
#pragma once

#include <algorithm>
#include <utility>

#include "base/matrix.h"
#include "base/vec.h"
#include "base/workspace.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Returns the first place from `begin` on that holds at least `wanted`. Its steps double, so its
// time follows the distance and not the length.
inline const std::int32_t* Gallop(const std::int32_t* begin, const std::int32_t* end,
                                  std::int32_t wanted) {
  Size step = 1;
  for (; step < end - begin && begin[step] < wanted; step *= 2) begin += step;
  return std::lower_bound(begin, begin + std::min<Size>(step, end - begin), wanted);
}

// Calls f(place among the ids, first output, offset among the values, count) for each part of a
// wanted row that the matrix keeps. One task makes all the calls for a column, in a fixed order.
template <typename F>
inline void ForKeptParts(Workspace& workspace, const Matrix& matrix, Size count,
                         const std::int32_t* ids, const F& f) {
  using Wanted = std::pair<std::int32_t, Size>;  // a grid row, and the id's place
  Wanted* wanted = workspace.Allocate<Wanted>(count);
  for (Size i = 0; i < count; ++i) wanted[i] = {ids[i] / matrix.height, i};
  std::sort(wanted, wanted + count);
  const Size columns = matrix.group_columns(), width = matrix.width;
  const Spans spans = Spans::OfAtMost(matrix.grid_columns(), CeilDiv(4 * kLine, width));
  workspace.team.For(spans.count, [&](Size span, int) {
    for (Size column = spans.begin(span); column < spans.begin(span + 1); ++column) {
      const Size unit = column % columns * width, first = column / columns * matrix.units() + unit;
      const std::int32_t* next = matrix.index + matrix.starts[column];
      const std::int32_t* const end = matrix.index + matrix.starts[column + 1];
      for (const Wanted* each = wanted; each != wanted + count && next != end; ++each) {
        if (*next < each->first) next = Gallop(next, end, each->first);
        if (next == end || *next != each->first) continue;
        const Size entry =
            (next - matrix.index) * matrix.height + ids[each->second] % matrix.height;
        f(each->second, first, entry * width, std::min(width, matrix.units() - unit));
      }
    }
  });
}

inline void LookUp(Workspace& workspace, const Matrix& matrix, Size count, const std::int32_t* ids,
                   Out rows) {
  for (Size i = 0; i < count; ++i) Zero(rows[i], matrix.outputs);
  ForKeptParts(workspace, matrix, count, ids, [&](Size i, Size first, Size offset, Size size) {
    for (Size j = 0; j < size; ++j) rows[i][first + j] = matrix.values[offset + j];
  });
}

inline void LookUpGradient(Workspace& workspace, const Matrix& matrix, Size count,
                           const std::int32_t* ids, In drows, float* dvalues) {
  Zero(dvalues, matrix.value_count);
  ForKeptParts(workspace, matrix, count, ids, [&](Size i, Size first, Size offset, Size size) {
    for (Size j = 0; j < size; ++j) dvalues[offset + j] += drows[i][first + j];
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
