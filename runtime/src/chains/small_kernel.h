// A dense product whose operands are read where they lie. It serves matrices so small that to pack
// them would take as long as to multiply by them.
#pragma once

#include "base/rows.h"
#include "base/vec.h"

namespace compressproj::COMPRESSPROJ_ISA {

// The factor whose numbers are read one at a time. Its two strides let it be a transpose.
struct Scalars {
  const float* data;
  Size row_stride, depth_stride;
};

constexpr int kSmallRows = kRegisters == 32 ? 8 : 4;

// The lanes are columns. `count` is the number of them in the last of the V vectors.
template <int R, int V, typename Count>
[[gnu::always_inline]] inline void MultiplySmallPart(Scalars a, In b, Size depth, Out c,
                                                     Count count, bool accumulate) {
  const auto lanes = [&](int v) { return v + 1 < V ? Size{kLanes} : Size{count}; };
  Vec sums[R][V] = {};
  for (Size k = 0; k < depth; ++k, a.data += a.depth_stride) {
    Unroll<V>([&](auto v) {
      const Vec given = Load(b[k] + v * kLanes, lanes(v));
      Unroll<R>([&](auto r) { sums[r][v] += a.data[r * a.row_stride] * given; });
    });
  }
  Unroll<R>([&](auto r) {
    Unroll<V>([&](auto v) {
      float* p = c[r] + v * kLanes;
      Store(p, accumulate ? sums[r][v] + Load(p, lanes(v)) : sums[r][v], lanes(v));
    });
  });
}

template <int R>
[[gnu::always_inline]] inline void MultiplySmallRows(Scalars a, In b, Size depth, Out c,
                                                     Size columns, bool accumulate) {
  constexpr std::integral_constant<Size, kLanes> kWhole;
  Size j = 0;
  for (; j + 2 * kLanes <= columns; j += 2 * kLanes) {
    MultiplySmallPart<R, 2>(a, b.At(0, j), depth, c.At(0, j), kWhole, accumulate);
  }
  ForVectors(j, columns, [&](Size first, auto count) {
    MultiplySmallPart<R, 1>(a, b.At(0, first), depth, c.At(0, first), count, accumulate);
  });
}

// c[r][j] (+)= Σ a[r][k] b[k][j]
[[gnu::flatten, gnu::noinline]] inline void MultiplySmall(Scalars a, Size rows, In b, Size depth,
                                                          Out c, Size columns, bool accumulate) {
  Size r = 0;
  for (; r + kSmallRows <= rows; r += kSmallRows, a.data += kSmallRows * a.row_stride) {
    MultiplySmallRows<kSmallRows>(a, b, depth, c.At(r, 0), columns, accumulate);
  }
  for (; r < rows; ++r, a.data += a.row_stride) {
    MultiplySmallRows<1>(a, b, depth, c.At(r, 0), columns, accumulate);
  }
}

}  // namespace compressproj::COMPRESSPROJ_ISA
