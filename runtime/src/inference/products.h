// Chooses the kernels for a matrix of a frozen model, which must serve one row and many.
#pragma once

#include <memory>

#include "dense/product.h"
#include "inference/permuted.h"
#include "inference/small_dense.h"
#include "inference/wide_strips.h"
#include "sparse/few_rows.h"
#include "sparse/product.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Usage kEndlessUse{/*transposed=*/false, /*rows=*/1, /*calls=*/Size{1} << 40};

// Null unless permutes should beat single loads, of which two take as long as a fetch.
inline std::unique_ptr<const Product> PermutedIfFaster(Workspace& workspace, const Matrix& matrix) {
  const Columns columns(matrix);
  const FetchPlan plan(columns, PermutedFloats::kShape);
  if (2 * plan.cost() * StripWidth(matrix.width) > matrix.value_count) return nullptr;
  return std::make_unique<PermutedFloats>(workspace, plan, matrix.inputs);
}

inline std::unique_ptr<const Product> SparseForFewRows(Workspace& workspace, const Matrix& matrix) {
  if (StripWidth(matrix.width) == kPanel) return std::make_unique<WideStrips>(workspace, matrix);
  if (auto permuted = PermutedIfFaster(workspace, matrix)) return permuted;
  return std::make_unique<SparseFewRows>(workspace, matrix, kEndlessUse);
}

class SparseForAnyRows final : public Product {
 public:
  SparseForAnyRows(Workspace& workspace, const Matrix& matrix)
      : few_(SparseForFewRows(workspace, matrix)), many_(workspace, matrix) {}

  Size ScratchFloats(Size rows, int seats) const override {
    return For(rows).ScratchFloats(rows, seats);
  }

  void Run(Team& team, Size rows, In x, Out y, Scratch& scratch) const override {
    For(rows).Run(team, rows, x, y, scratch);
  }

 private:
  const Product& For(Size rows) const { return rows <= SparseFewRows::kMostRows ? *few_ : many_; }

  const std::unique_ptr<const Product> few_;
  const SparseProduct many_;
};

inline std::unique_ptr<const Product> PrepareForInference(Workspace& workspace,
                                                          const Matrix& matrix) {
  if (matrix.kind == Kind::kSparse) return std::make_unique<SparseForAnyRows>(workspace, matrix);
  if (SmallDense::Suits(matrix)) return std::make_unique<SmallDense>(workspace, matrix);
  return std::make_unique<DenseProduct>(workspace, matrix, kEndlessUse);
}

}  // namespace compressproj::COMPRESSPROJ_ISA
