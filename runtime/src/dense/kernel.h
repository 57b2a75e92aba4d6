// The innermost loop of every dense product: one tile times one slice. The lanes of a vector are
// features of the result, so no number of rows needs padding.
#pragma once

#include "base/tiles.h"
#include "dense/slices.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr int kDenseRows = (kRegisters - 4) / kSliceVectors;  // The most rows in a tile.
constexpr Size kDenseTile = RoundUp(kDenseRows, kLanes);      // The stride of a tile.

struct DenseArguments {
  const float* a;  // The tile, [depth][kDenseTile].
  const float* b;  // The slice, [depth][kSlice].
  Size depth;
  Out c;
  Size columns;
  bool accumulate;
  Size ahead, pace;  // Step k prefetches b + ahead + k * pace, where later weights lie.
};

// c[r][j] (+)= Σ a[k][r] b[k][j], for R rows and the first V vectors of the slice.
template <int R, int V>
[[gnu::flatten, gnu::noinline]] void MultiplyDense(const DenseArguments& given) {
  Vec sums[R][V] = {};
  const Out c = given.c;
  Unroll<R>([&](auto r) {
    Prefetch(c[r]);
    Prefetch(c[r], V * kLanes - 1);
  });
  const float *a = given.a, *b = given.b;
  const Size pace = given.pace;
  Size ahead = given.ahead;
#pragma GCC unroll 2
  for (Size k = given.depth; k > 0; --k, a += kDenseTile, b += kSlice, ahead += pace) {
    Vec weights[V];
    Unroll<V>([&](auto j) { weights[j] = Load(b + j * kLanes); });
    Prefetch(given.b, ahead);
    Unroll<R>([&](auto r) { Unroll<V>([&](auto j) { sums[r][j] += a[r] * weights[j]; }); });
  }
  const Size columns = given.columns;
  const bool accumulate = given.accumulate;
  Unroll<R>([&](auto r) {
    Unroll<V>([&](auto j) {
      float* p = c[r] + j * kLanes;
      const Size count = columns - j * kLanes;
      Store(p, accumulate ? sums[r][j] + Load(p, count) : sums[r][j], count);
    });
  });
}

constexpr int kUntiledRows = 2;  // So few rows are read where they lie, without a tile.

// The same for rows of x. The depths take turns among a few sums, so that no multiply-add waits.
template <int R>
[[gnu::flatten, gnu::noinline]] void MultiplyUntiled(In x, const float* b, Size depth, Out c,
                                                     Size columns, bool accumulate) {
  constexpr int kTurns = kSliceVectors > 2 ? 1 : 4 / R;
  Vec sums[kTurns][R][kSliceVectors] = {};
  const auto add = [&](auto turn) {
    Unroll<kSliceVectors>([&](auto j) {
      const Vec weights = Load(b + j * kLanes);
      Unroll<R>([&](auto r) { sums[turn][r][j] += *x[r] * weights; });
    });
    b += kSlice, ++x.data;
  };
  const float* const end = b + depth / kTurns * kTurns * kSlice;
  while (b != end) Unroll<kTurns>(add);
  for (Size k = 0; k < depth % kTurns; ++k) add(std::integral_constant<int, 0>{});
  Unroll<R>([&](auto r) {
    Unroll<kSliceVectors>([&](auto j) {
      Unroll<kTurns - 1>([&](auto turn) { sums[0][r][j] += sums[turn + 1][r][j]; });
      float* p = c[r] + j * kLanes;
      const Size count = columns - j * kLanes;
      Store(p, accumulate ? sums[0][r][j] + Load(p, count) : sums[0][r][j], count);
    });
  });
}

inline void MultiplyDense(Size rows, const DenseArguments& given) {
  WithConstant<kDenseRows>(rows, [&](auto r) {
    given.columns > kLanes ? MultiplyDense<r, kSliceVectors>(given) : MultiplyDense<r, 1>(given);
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
