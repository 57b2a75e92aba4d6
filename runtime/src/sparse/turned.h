// The sparse kernels keep a tile of all the inputs in the cache, and stream the outputs. A matrix
// of far more inputs than outputs, such as a tied embedding, is therefore *turned*: its transpose
// is made a sparse matrix of its own, and the opposite product runs on that.
#pragma once

#include "sparse/entries.h"

namespace compressproj::COMPRESSPROJ_ISA {

// The transpose's strips are as wide as the blocks are high, and narrow ones would cost the gain.
inline bool SuitsTurning(const Matrix& matrix, Size rows) {
  return matrix.inputs >= std::max<Size>(2048, 4 * matrix.outputs) && matrix.groups == 1 &&
         matrix.height % 4 == 0 && rows >= 64;
}

class Turned {
 public:
  Turned(Workspace& workspace, const Matrix& given)
      : workspace_(workspace),
        pattern_(workspace, given),
        height_(given.height),
        width_(given.width),
        blocks_(pattern_.entries() / height_),
        places_(workspace.Allocate<std::int32_t>(blocks_)) {
    auto* index = workspace.Allocate<std::int32_t>(blocks_);
    auto* starts = workspace.Allocate<std::int32_t>(given.grid_rows() + 2);
    std::fill_n(starts, given.grid_rows() + 2, 0);
    ForBlocks([&](Size, Size row, Size) { ++starts[row + 2]; });
    std::partial_sum(starts, starts + given.grid_rows() + 2, starts);
    ForBlocks([&](Size block, Size row, Size column) {
      index[places_[block] = starts[row + 1]++] = column;
    });
    const Layout layout{Kind::kSparse, given.outputs, given.inputs, 1, 1, width_, height_};
    matrix_ = {layout, nullptr, index, starts, blocks_ * height_ * width_};
  }

  // The transpose without its values, which is all that a weight gradient needs.
  const Matrix& pattern() const { return matrix_; }

  Matrix WithValues() const {
    const float* from = EntryWeights(workspace_, pattern_);
    float* to = workspace_.Allocate<float>(matrix_.value_count);
    ForWeights([=](Size own, Size turned) { to[turned] = from[own]; });
    Matrix matrix = matrix_;
    matrix.values = to;
    return matrix;
  }

  // From values of the transpose to those of the given matrix.
  void TurnBack(const float* from, float* result) const {
    const bool masked = pattern_.matrix.kind == Kind::kMasked;
    float* to = masked ? workspace_.Allocate<float>(matrix_.value_count) : result;
    ForWeights([=](Size own, Size turned) { to[own] = from[turned]; });
    if (masked) SpreadEntries(workspace_.team, pattern_, to, result);
  }

 private:
  // Calls f(number, grid row, grid column) for each block of the given matrix.
  template <typename F>
  void ForBlocks(const F& f) const {
    for (Size column = 0, block = 0; column < pattern_.matrix.grid_columns(); ++column) {
      const Strip strip = pattern_.column(column);
      for (Size k = 0; k < strip.count; k += height_) f(block++, strip.rows[k] / height_, column);
    }
  }

  // Calls f(place among the given entries' weights, place among the transpose's values).
  template <typename F>
  void ForWeights(const F& f) const {
    const Spans spans = Spans::OfAtMost(blocks_, 512);
    workspace_.team.For(spans.count, [&, height = height_, width = width_](Size span, int) {
      for (Size block = spans.begin(span), end = spans.begin(span + 1); block < end; ++block) {
        const Size own = block * height * width, turned = places_[block] * height * width;
        for (Size i = 0; i < height; ++i) {
          for (Size j = 0; j < width; ++j) f(own + i * width + j, turned + j * height + i);
        }
      }
    });
  }

  Workspace& workspace_;
  const Pattern pattern_;
  const Size height_, width_, blocks_;
  std::int32_t* const places_;  // For each block, its number in the transpose.
  Matrix matrix_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
