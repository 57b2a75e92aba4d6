// The innermost loop of every dense product: one tile times one slice. The lanes of a vector are
// features of the result, so no number of rows needs padding.
#pragma once

#include "base/tiles.h"
#include "dense/slices.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr int kDenseRows = kRegisters == 32 ? 14 : 6;     // The most rows in a tile.
constexpr Size kDenseTile = RoundUp(kDenseRows, kLanes);  // The stride of a tile.

struct DenseArguments {
  const float* a;  // The tile, [depth][kDenseTile].
  const float* b;  // The slice, [depth][kSlice].
  Size depth;
  Out c;
  Size columns;
  bool accumulate;
  Size ahead, pace;  // Step k prefetches b + ahead + k * pace, where later weights lie.
};

// c[r][j] (+)= Σ a[k][r] b[k][j]
template <int R>
[[gnu::flatten, gnu::noinline]] void MultiplyDense(const DenseArguments& given) {
  Vec sums[R][2] = {};
  const Out c = given.c;
  Unroll<R>([&](auto r) {
    Prefetch(c[r]);
    Prefetch(c[r], kSlice - 1);
  });
  const float *a = given.a, *b = given.b;
  const Size pace = given.pace;
  Size ahead = given.ahead;
#pragma GCC unroll 2
  for (Size k = given.depth; k > 0; --k, a += kDenseTile, b += kSlice, ahead += pace) {
    const Vec left = Load(b), right = Load(b + kLanes);
    Prefetch(given.b, ahead);
    Unroll<R>([&](auto r) {
      sums[r][0] += a[r] * left;
      sums[r][1] += a[r] * right;
    });
  }
  const Size columns = given.columns;
  const bool accumulate = given.accumulate;
  Unroll<R>([&](auto r) {
    Unroll<2>([&](auto j) {
      float* p = c[r] + j * kLanes;
      const Size count = columns - j * kLanes;
      Store(p, accumulate ? sums[r][j] + Load(p, count) : sums[r][j], count);
    });
  });
}

inline void MultiplyDense(Size rows, const DenseArguments& given) {
  WithConstant<kDenseRows>(rows, [&](auto r) { MultiplyDense<r>(given); });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
