// The product with a chain: the rows go through the product of each stage in turn.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "base/product.h"
#include "base/vec.h"

namespace compressproj::COMPRESSPROJ_ISA {

class ChainProduct final : public Product {
 public:
  struct Stage {
    std::unique_ptr<const Product> product;
    Size features;  // Those of its result.
  };

  explicit ChainProduct(std::vector<Stage> stages) : stages_(std::move(stages)) {
    for (std::size_t i = 0; i + 1 < stages_.size(); ++i) {
      stride_ = std::max(stride_, RoundUp(stages_[i].features, kLine) | kLine);
    }
  }

  // Scratch holds the rows before and after a stage, and then that stage's own.
  Size ScratchFloats(Size rows, int seats) const override {
    Size most = 0;
    for (const Stage& stage : stages_) {
      most = std::max(most, stage.product->ScratchFloats(rows, seats));
    }
    return 2 * rows * stride_ + most;
  }

  void Run(Team& team, Size rows, In x, Out y, Scratch& scratch) const override {
    const bool backwards = scratch.Turn();
    for (std::size_t i = 0; i < stages_.size(); ++i) {
      const Out between{scratch.floats + i % 2 * rows * stride_, stride_};
      Scratch own{scratch.floats + 2 * rows * stride_, backwards};
      stages_[i].product->Run(team, rows, x, i + 1 < stages_.size() ? between : y, own);
      x = between;
    }
  }

 private:
  const std::vector<Stage> stages_;
  Size stride_ = 0;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
