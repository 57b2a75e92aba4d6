// Writes out a sparse matrix in full, for when it keeps so much that the dense kernels are faster.
// It is written as its transpose, in whose rows the entries of a column lie in their order.
#pragma once

#include "sparse/pattern.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Calls f(row of the transpose, strip) for each output. The strip begins at that output.
template <typename F>
inline void ForEachOutput(Workspace& workspace, const Matrix& matrix, float* transpose,
                          const F& f) {
  // A strip's rows are checked on their way to the cache, if they need no expanding first.
  const bool unchecked = matrix.height == 1;
  const Pattern pattern(workspace, matrix, unchecked);
  std::atomic<bool> inside{true};
  workspace.team.For(pattern.panels(), [&](Size index, int) {
    const Panel& panel = pattern.panel(index);
    const std::int32_t* checked = nullptr;
    for (Size j = 0; j < panel.count; ++j) {
      const Strip strip = pattern.strip(panel, j);
      if (unchecked && strip.count > 0 && strip.rows != checked) {
        if (!pattern.Inside(checked = strip.rows, strip.count)) return void(inside = false);
      }
      f(transpose + (panel.feature + j) * matrix.inputs, strip);
    }
  });
  Pattern::RequireInside(inside);
}

// Returns the dense matrix of `values` that has the sizes of Wᵀ.
inline Matrix DenseTranspose(const Matrix& matrix, const float* values) {
  const Layout layout{Kind::kDiagonal, matrix.outputs, matrix.inputs, 1, 1, 1, 1};
  return {layout, values, nullptr, nullptr, matrix.inputs * matrix.outputs};
}

inline Matrix TransposeInFull(Workspace& workspace, const Matrix& matrix) {
  const Size inputs = matrix.inputs;
  float* transpose = workspace.Allocate<float>(inputs * matrix.outputs);
  const auto write = [inputs, values = matrix.values](float* row, const Strip strip) {
    Zero(row, inputs);
    const float* w = values + strip.offset;
    for (Size k = 0; k < strip.count; ++k) {
      if (strip.rows[k] < inputs) row[strip.rows[k]] += w[k * strip.stride];
    }
  };
  ForEachOutput(workspace, matrix, transpose, write);
  return DenseTranspose(matrix, transpose);
}

// Picks the values that `matrix` keeps out of a full `transpose`.
inline void PickFromTranspose(Workspace& workspace, const Matrix& matrix, float* transpose,
                              float* values) {
  const Size inputs = matrix.inputs;
  if (matrix.units() % matrix.width) Zero(values, matrix.value_count);  // Some lie past the edge.
  const auto pick = [inputs, values](const float* row, const Strip strip) {
    float* w = values + strip.offset;
    for (Size k = 0; k < strip.count; ++k) {
      w[k * strip.stride] = strip.rows[k] < inputs ? row[strip.rows[k]] : 0;
    }
  };
  ForEachOutput(workspace, matrix, transpose, pick);
}

}  // namespace compressproj::COMPRESSPROJ_ISA
