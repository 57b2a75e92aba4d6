// Chooses the kernels for a matrix. A masked or a sparse one takes the dense kernels while it keeps
// enough of its weights.
#pragma once

#include <memory>

#include "chains/permutation.h"
#include "chains/product.h"
#include "chains/shared.h"
#include "dense/few_rows.h"
#include "dense/gradient.h"
#include "dense/product.h"
#include "sparse/few_rows.h"
#include "sparse/gradient.h"
#include "sparse/in_full.h"
#include "sparse/product.h"
#include "sparse/single_gradient.h"
#include "sparse/single_product.h"
#include "sparse/transposed.h"
#include "sparse/turned.h"

namespace compressproj::COMPRESSPROJ_ISA {

enum class Pass { kForward, kTransposed, kGradient };

inline Size KeptBlocks(const Matrix& matrix) {
  if (matrix.kind == Kind::kSparse) return matrix.starts[matrix.grid_columns()];
  Size kept = 0;
  for (Size i = 0, end = matrix.grid_rows() * matrix.words(); i < end; ++i) {
    kept += __builtin_popcount(static_cast<std::uint32_t>(matrix.index[i]));
  }
  return kept;
}

inline bool UseTallTiles(const Matrix& matrix, Size rows, Size calls) {
  return SuitsTallTiles(matrix, rows, calls) &&
         KeptBlocks(matrix) >= matrix.inputs * matrix.outputs / 64;
}

// Compares two estimates, in units of one multiply-add of the dense kernel. The choice depends on
// the arguments alone, never on a timing, so a result has the same bits on every run.
inline bool UseSparse(const Matrix& matrix, Pass pass, Size rows, Size calls) {
  if (matrix.kind == Kind::kDiagonal) return false;
  const Size blocks = KeptBlocks(matrix), width = StripWidth(matrix.width);
  if (blocks >= Size{1} << 31) return false;  // Lists of blocks are counted in 32 bits.
  // A sparse multiply-add costs this many dense ones, by pass, for strips of 1, 2, 4 and 16. The
  // first table was measured with vectors of 16 lanes, and the second with 8.
  constexpr double kSlowdown[2][3][4] = {
      {{4.5, 2.6, 1.7, 1.2}, {8, 4.2, 2.4, 1.4}, {5, 3, 2, 1.25}},
      {{4.5, 2.1, 1.6, 1.5}, {7, 2.9, 2, 1.7}, {5, 2.3, 1.9, 1.75}}};
  constexpr double kPackWeight = 30, kPackEntry = 400, kTallSlowdown = kLanes < 16 ? 2.3 : 3;
  const bool tall = SuitsTallTiles(matrix, rows, calls);
  const double slowdown =
      tall ? kTallSlowdown
           : kSlowdown[kLanes < 16][static_cast<int>(pass)][width == kPanel ? 3 : width / 2];
  const bool exact_rows = pass == Pass::kForward && (width == kPanel || rows <= 2);
  const double sparse_rows = exact_rows ? rows : RoundUp(rows, kLanes);
  const double entries = 1.0 * blocks * matrix.height, weights = entries * matrix.width;
  double sparse = weights * slowdown * sparse_rows * calls;
  // With few rows the dense kernel waits for its weights.
  const double dense_rows = std::max<Size>(rows, 8);
  const double places = 1.0 * matrix.inputs * matrix.outputs;
  double dense = places * (kPackWeight + dense_rows * calls);
  // Each kind is stored as one of the two kernels reads it, and must be moved for the other.
  if (matrix.kind == Kind::kMasked) {
    sparse += entries * kPackEntry + weights * kPackWeight;
  } else {
    sparse += tall ? entries * kPackEntry : 0;
    dense += (places + 2 * weights) * kPackWeight;
  }
  return sparse < dense;
}

inline std::unique_ptr<const Product> PrepareProduct(Workspace&, const Matrix&, const Usage&);

inline std::unique_ptr<const Product> PrepareChain(Workspace& workspace, const Matrix& chain,
                                                   const Usage& usage) {
  std::vector<ChainProduct::Stage> stages;
  for (Size i = 0; i < chain.blocks; ++i) {
    const Matrix& stage = chain.stages[usage.transposed ? chain.blocks - 1 - i : i];
    stages.push_back(
        {PrepareProduct(workspace, stage, usage), usage.transposed ? stage.inputs : stage.outputs});
  }
  return std::make_unique<ChainProduct>(std::move(stages));
}

inline std::unique_ptr<const Product> PrepareProduct(Workspace& workspace, const Matrix& matrix,
                                                     const Usage& usage) {
  const auto [transposed, rows, calls] = usage;
  if (matrix.kind == Kind::kChain) return PrepareChain(workspace, matrix, usage);
  if (matrix.kind == Kind::kPermutation) {
    return std::make_unique<PermutationProduct>(matrix, transposed);
  }
  if (matrix.kind == Kind::kShared) {
    return std::make_unique<SharedProduct>(workspace, matrix, transposed);
  }
  if (!UseSparse(matrix, transposed ? Pass::kTransposed : Pass::kForward, rows, calls)) {
    if (matrix.kind == Kind::kSparse) {
      return PrepareProduct(workspace, TransposeInFull(workspace, matrix),
                            {!transposed, rows, calls});
    }
    // Packed weights are read as one stream, which is faster. One row of a matrix that outgrows the
    // caches gains the least from that, so it needs more calls to pay for the packing.
    const Size few_calls = rows == 1 && matrix.value_count > 8 * kCacheFloats ? 32 : 8;
    if (!transposed && rows <= DenseFewRows::kMostRows && calls <= few_calls) {
      return std::make_unique<DenseFewRows>(workspace, matrix);
    }
    return std::make_unique<DenseProduct>(workspace, matrix, usage);
  }
  if (SuitsTurning(matrix, rows)) {
    return PrepareProduct(workspace, Turned(workspace, matrix).WithValues(),
                          {!transposed, rows, calls});
  }
  if (UseTallTiles(matrix, rows, calls)) {
    return std::make_unique<SingleProduct>(workspace, matrix, usage);
  }
  if (transposed) return std::make_unique<SparseTransposed>(workspace, matrix);
  if (rows <= SparseFewRows::kMostRows) {
    return std::make_unique<SparseFewRows>(workspace, matrix, usage);
  }
  return std::make_unique<SparseProduct>(workspace, matrix);
}

inline void WeightGradient(Workspace& workspace, const Matrix& matrix, Size rows, In x, In dy,
                           float* dvalues, bool kept_only) {
  Require(matrix.kind != Kind::kChain, "A chain's gradient is taken stage by stage.");
  if (rows == 0 || matrix.value_count == 0) return Zero(dvalues, matrix.value_count);
  if (matrix.kind == Kind::kShared) return SharedGradient(workspace, matrix, rows, x, dy, dvalues);
  if (UseSparse(matrix, Pass::kGradient, rows, 1)) {
    if (matrix.kind == Kind::kMasked && !kept_only)
      ZeroAll(workspace.team, dvalues, matrix.value_count);
    if (SuitsTurning(matrix, rows)) {
      const Turned turned(workspace, matrix);
      float* gradient = workspace.Allocate<float>(turned.pattern().value_count);
      SparseGradient(workspace, turned.pattern(), rows, dy, x, gradient);
      return turned.TurnBack(gradient, dvalues);
    }
    const auto gradient = UseTallTiles(matrix, rows, 1) ? SingleGradient : SparseGradient;
    return gradient(workspace, matrix, rows, x, dy, dvalues);
  }
  if (matrix.kind != Kind::kSparse) return DenseGradient(workspace, matrix, rows, x, dy, dvalues);
  float* transpose = workspace.Allocate<float>(matrix.inputs * matrix.outputs);
  DenseGradient(workspace, DenseTranspose(matrix, transpose), rows, dy, x, transpose);
  PickFromTranspose(workspace, matrix, transpose, dvalues);
}

}  // namespace compressproj::COMPRESSPROJ_ISA
