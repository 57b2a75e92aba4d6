// Chooses the kernels for a matrix. A masked one changes from dense to sparse as it is pruned.
#pragma once

#include <memory>

#include "dense/few_rows.h"
#include "dense/gradient.h"
#include "dense/product.h"
#include "sparse/few_rows.h"
#include "sparse/gradient.h"
#include "sparse/product.h"
#include "sparse/single_gradient.h"
#include "sparse/single_product.h"
#include "sparse/transposed.h"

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
  if (matrix.kind != Kind::kMasked) return matrix.kind == Kind::kSparse;
  const Size blocks = KeptBlocks(matrix), width = StripWidth(matrix.width);
  if (blocks >= Size{1} << 31) return false;  // Lists of blocks are counted in 32 bits.
  // A sparse multiply-add costs this many dense ones, by pass, for strips of 1, 2, 4 and 16.
  constexpr double kSlowdown[3][4] = {{4.5, 2.6, 1.7, 1.2}, {8, 4.2, 2.4, 1.4}, {5, 3, 2, 1.25}};
  constexpr double kPackWeight = 30, kPackEntry = 400;
  constexpr double kTallSlowdown = 3;
  const double slowdown = SuitsTallTiles(matrix, rows, calls)
                              ? kTallSlowdown
                              : kSlowdown[static_cast<int>(pass)][width == kPanel ? 3 : width / 2];
  const bool exact_rows = pass == Pass::kForward && (width == kPanel || rows <= 2);
  const double sparse_rows = exact_rows ? rows : RoundUp(rows, kLanes);
  const double entries = 1.0 * blocks * matrix.height, weights = entries * matrix.width;
  const double sparse =
      entries * kPackEntry + weights * (kPackWeight + slowdown * sparse_rows * calls);
  // With few rows the dense kernel waits for its weights.
  const double dense_rows = std::max<Size>(rows, 8);
  return sparse < 1.0 * matrix.inputs * matrix.outputs * (kPackWeight + dense_rows * calls);
}

inline std::unique_ptr<const Product> PrepareProduct(Workspace& workspace, const Matrix& matrix,
                                                     const Usage& usage) {
  const auto [transposed, rows, calls] = usage;
  if (!UseSparse(matrix, transposed ? Pass::kTransposed : Pass::kForward, rows, calls)) {
    // Packing pays if it is used often, except for one row of a matrix that outgrows the caches.
    const bool unpacked = calls <= 8 || (rows == 1 && matrix.value_count > 8 * kCacheFloats);
    if (!transposed && rows <= DenseFewRows::kMostRows && unpacked) {
      return std::make_unique<DenseFewRows>(workspace, matrix);
    }
    return std::make_unique<DenseProduct>(workspace, matrix, usage);
  }
  if (UseTallTiles(matrix, rows, calls)) {
    return std::make_unique<SingleProduct>(workspace, matrix, transposed);
  }
  if (transposed) return std::make_unique<SparseTransposed>(workspace, matrix);
  if (rows <= SparseFewRows::kMostRows) {
    return std::make_unique<SparseFewRows>(workspace, matrix, usage);
  }
  return std::make_unique<SparseProduct>(workspace, matrix);
}

inline void WeightGradient(Workspace& workspace, const Matrix& matrix, Size rows, In x, In dy,
                           float* dvalues) {
  if (rows == 0) return Zero(dvalues, matrix.value_count);
  const auto gradient = !UseSparse(matrix, Pass::kGradient, rows, 1) ? DenseGradient
                        : UseTallTiles(matrix, rows, 1)              ? SingleGradient
                                                                     : SparseGradient;
  gradient(workspace, matrix, rows, x, dy, dvalues);
}

}  // namespace compressproj::COMPRESSPROJ_ISA
