// The product with a permutation, or with its transpose, which undoes it.
#pragma once

#include "base/matrix.h"
#include "base/product.h"
#include "base/vec.h"

namespace compressproj::COMPRESSPROJ_ISA {

class PermutationProduct final : public Product {
 public:
  PermutationProduct(const Matrix& matrix, bool transposed)
      : index_(matrix.index),
        width_(matrix.width),
        count_(matrix.outputs / width_),
        transposed_(transposed) {}

  Size ScratchFloats(Size, int) const override { return 0; }

  void Run(Team& team, Size rows, In x, Out y, Scratch&) const override {
    const Spans spans{rows, std::min<Size>(rows, team.size())};
    team.For(spans.count, [&](Size span, int) {
      for (Size r = spans.begin(span); r < spans.begin(span + 1); ++r) Permute(x[r], y[r]);
    });
  }

 private:
  [[gnu::flatten]] void Permute(const float* x, float* y) const {
    for (Size span = 0; span < count_; ++span) {
      const float* from = x + (transposed_ ? span : index_[span]) * width_;
      float* to = y + (transposed_ ? index_[span] : span) * width_;
      Size i = 0;
      for (; i + kLanes <= width_; i += kLanes) Store(to + i, Load(from + i));
      for (; i < width_; ++i) to[i] = from[i];
    }
  }

  const std::int32_t* const index_;
  const Size width_, count_;
  const bool transposed_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
