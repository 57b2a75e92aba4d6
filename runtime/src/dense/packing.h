// Packs slices of the weights, in the order that slices.h draws.
#pragma once

#include "dense/slices.h"
#include "dense/weights.h"

namespace compressproj::COMPRESSPROJ_ISA {

// A *bundle* is a few neighbouring slices that are packed together, so that each row of the matrix
// is read in long stretches. It has at most this many.
constexpr Size kBundle = 256 / kSlice;

// Writes the depths [first, first + depth) of `count` slices of W as [slice][depth][kSlice].
[[gnu::flatten]] inline void PackBundle(const DenseWeights& weights, const Slices::Slice* slices,
                                        Size count, Size first, Size depth, float* to) {
  for (Size k = 0; k < depth; ++k) {
    DenseWeights::Row row{};
    for (Size s = 0; s < count; ++s) {
      const auto& slice = slices[s];
      if (s == 0 || slice.block != slices[s - 1].block) row = weights.row(slice.block, first + k);
      for (Size j = 0; j < kSlice; j += kLanes) {
        if (j % kLine == 0) Prefetch(row.values, 4 * weights.outputs + slice.column + j);
        Store(to + (s * depth + k) * kSlice + j, row.Read(slice.column + j, slice.count - j));
      }
    }
  }
}

// Does the same for one slice of Wᵀ.
[[gnu::flatten]] inline void PackTransposed(const DenseWeights& weights, const Slices::Slice& slice,
                                            Size first, Size depth, float* to) {
  for (Size j = 0; j < kSlice; j += kLanes) {
    DenseWeights::Row rows[kLanes];  // Past the slice's end, its last row stands in.
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = weights.row(slice.block, slice.column + std::min(j + i, slice.count - 1));
    }
    for (Size k = 0; k < depth; k += kLanes) {
      Vec v[kLanes];
      Unroll<kLanes>([&](auto i) { v[i] = rows[i].Read(first + k, depth - k); });
      Transpose(v);
      Unroll<kLanes>([&](auto i) {
        if (k + i < depth) Store(to + (k + i) * kSlice + j, v[i]);
      });
    }
  }
}

}  // namespace compressproj::COMPRESSPROJ_ISA
