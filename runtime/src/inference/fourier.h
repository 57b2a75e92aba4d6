// The two kernels of a Fourier transform. model/operations/fourier.cc puts them together.
#pragma once

#include "base/vec.h"
#include "inference/kernels.h"

namespace compressproj::COMPRESSPROJ_ISA {

template <int R>
[[gnu::flatten]] void MultiplySmallRows(const SmallProduct sizes, const float* a, const float* b,
                                        float* c) {
  constexpr int kWide = kLanes < kLine ? 2 : 1;  // The vectors of columns that go together.
  for (Size j = 0; j < sizes.columns; j += kWide * kLanes) {
    Vec sums[R][kWide] = {};
    for (Size k = 0; k < sizes.depth; ++k) {
      Unroll<R>([&](auto r) {
        const float factor = a[r * sizes.row_stride + k * sizes.depth_stride];
        Unroll<kWide>(
            [&](auto v) { sums[r][v] += factor * Load(b + k * sizes.columns + j + v * kLanes); });
      });
    }
    Unroll<R>([&](auto r) {
      Unroll<kWide>([&](auto v) { Store(c + r * sizes.columns + j + v * kLanes, sums[r][v]); });
    });
  }
}

inline void MultiplySmall(const SmallProduct& sizes, const float* a, const float* b, float* c) {
  constexpr int kMostRows = 6;
  const Spans passes = Spans::OfAtMost(sizes.rows, kMostRows);
  for (Size pass = 0; pass < passes.count; ++pass) {
    const Size first = passes.begin(pass);
    WithConstant<kMostRows>(passes.size(pass), [&](auto rows) {
      MultiplySmallRows<rows>(sizes, a + first * sizes.row_stride, b, c + first * sizes.columns);
    });
  }
}

inline void Rotate(float* numbers, const float* factors, Size rows, Size columns) {
  for (Size row = 0; row < rows; ++row) {
    for (Size at = 2 * row * columns, end = at + columns; at < end; at += kLanes) {
      const Vec real = Load(numbers + at), imaginary = Load(numbers + at + columns);
      const Vec cosine = Load(factors + at), sine = Load(factors + at + columns);
      Store(numbers + at, real * cosine - imaginary * sine);
      Store(numbers + at + columns, real * sine + imaginary * cosine);
    }
  }
}

}  // namespace compressproj::COMPRESSPROJ_ISA
