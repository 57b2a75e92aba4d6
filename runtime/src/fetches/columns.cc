#include "fetches/columns.h"

#include <algorithm>
#include <numeric>

namespace compressproj {
namespace {

// These call f(input, output, weight) for every weight, and for each output with rising inputs.
template <typename F>
void ForDiagonalWeights(const Matrix& matrix, const F& f) {
  const Size height = matrix.inputs / matrix.blocks, width = matrix.outputs / matrix.blocks;
  const Size run = width / matrix.groups;
  for (Size first = 0; first < matrix.outputs; first += run) {
    const Size group = first / matrix.units(), block = first % matrix.units() / run;
    for (Size unit = 0; unit < run; unit += kLine) {  // A few outputs at a time stay in the cache.
      for (Size input = block * height; input < (block + 1) * height; ++input) {
        const float* row = matrix.values + input * width + group * run;
        for (Size j = unit; j < std::min(run, unit + kLine); ++j) f(input, first + j, row[j]);
      }
    }
  }
}

template <typename F>
void ForSparseWeights(const Matrix& matrix, const F& f) {
  for (Size column = 0; column < matrix.grid_columns(); ++column) {
    const Size unit = column % matrix.group_columns() * matrix.width;
    const Size first = column / matrix.group_columns() * matrix.units() + unit;
    const Size width = std::min(matrix.width, matrix.units() - unit);
    for (Size block = matrix.starts[column]; block < matrix.starts[column + 1]; ++block) {
      const Size top = matrix.index[block] * matrix.height;
      for (Size i = 0; i < std::min(matrix.height, matrix.inputs - top); ++i) {
        const float* row = matrix.values + (block * matrix.height + i) * matrix.width;
        for (Size j = 0; j < width; ++j) f(top + i, first + j, row[j]);
      }
    }
  }
}

template <typename F>
void ForWeights(const Matrix& matrix, const F& f) {
  matrix.kind == Kind::kSparse ? ForSparseWeights(matrix, f) : ForDiagonalWeights(matrix, f);
}

Size RunOf(const Matrix& matrix) {
  if (matrix.kind == Kind::kSparse) return matrix.units();
  return matrix.blocks == 1 ? matrix.outputs : matrix.units() / matrix.blocks;
}

}  // namespace

Columns::Columns(const Matrix& matrix)
    : inputs(matrix.inputs), outputs(matrix.outputs), run(RunOf(matrix)), starts(outputs + 1) {
  ForWeights(matrix, [&](Size, Size output, float weight) { starts[output + 1] += weight != 0; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  input_of.resize(starts.back());
  weights.resize(starts.back());
  std::vector<Size> next = starts;
  ForWeights(matrix, [&](Size input, Size output, float weight) {
    if (weight == 0) return;
    input_of[next[output]] = input;
    weights[next[output]++] = weight;
  });
}

}  // namespace compressproj
