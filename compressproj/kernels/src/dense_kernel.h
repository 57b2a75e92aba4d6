// The innermost loop of every dense product. Outputs are the vector, so no batch size is padded.
#pragma once

#include "tiles.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kSlice = 2 * kLanes;                       // columns of the result
constexpr int kDenseRows = kRegisters == 32 ? 14 : 6;     // the most rows of it
constexpr Size kDenseTile = RoundUp(kDenseRows, kLanes);  // their stride in a tile

struct DenseBlock {
  const float* a;  // [depth][kDenseTile]
  const float* b;  // [depth][kSlice]
  Size depth;
  Out c;
  Size columns;
  bool accumulate;
  Size ahead, pace;  // Step k prefetches b + ahead + k * pace: weights that come next.
};

// c[r][j] (+)= Σ a[k][r] b[k][j]
template <int R>
[[gnu::flatten, gnu::noinline]] void MultiplyDense(const DenseBlock& block) {
  Vec sums[R][2] = {};
  const Out c = block.c;
  Unroll<R>([&](auto r) {
    Prefetch(c[r]);
    Prefetch(c[r], kSlice - 1);
  });
  const float *a = block.a, *b = block.b;
  const Size pace = block.pace;
  Size ahead = block.ahead;
#pragma GCC unroll 2
  for (Size k = block.depth; k > 0; --k, a += kDenseTile, b += kSlice, ahead += pace) {
    const Vec left = Load(b), right = Load(b + kLanes);
    Prefetch(block.b, ahead);
    Unroll<R>([&](auto r) {
      sums[r][0] += a[r] * left;
      sums[r][1] += a[r] * right;
    });
  }
  const Size columns = block.columns;
  const bool accumulate = block.accumulate;
  Unroll<R>([&](auto r) {
    Unroll<2>([&](auto j) {
      float* p = c[r] + j * kLanes;
      const Size count = columns - j * kLanes;
      Store(p, accumulate ? sums[r][j] + Load(p, count) : sums[r][j], count);
    });
  });
}

inline void MultiplyDense(Size rows, const DenseBlock& block) {
  WithConstant<kDenseRows>(rows, [&](auto r) { MultiplyDense<r>(block); });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
