// The weight gradient of a dense or block-diagonal matrix: dvalues = xᵀ dy.
#pragma once

#include "dense/kernel.h"
#include "dense/weights.h"

namespace compressproj::COMPRESSPROJ_ISA {

// This is the dense kernel with the roles changed. Its tiles hold inputs, its slices are cut from
// dy, and its depth is the rows of x. Under a mask, the dropped weights are zeroed at the end.
[[gnu::flatten]] inline void DenseGradient(Workspace& workspace, const Matrix& matrix, Size rows,
                                           In x, In dy, float* dvalues) {
  Team& team = workspace.team;
  const DenseWeights weights(workspace, matrix);
  const Slices slices{OutputSide(matrix)};
  const Size blocks = weights.blocks;
  const Spans pieces = Spans::OfAtMost(rows, 256),
              tiles = Spans::OfAtMost(weights.inputs, kDenseRows);
  const Size tile_floats = pieces.largest() * kDenseTile, slice_floats = pieces.largest() * kSlice;
  const Spans chunks = Spans::OfAtMost(tiles.count, 5 * kCacheFloats / (4 * tile_floats));
  float* packed_x = workspace.Allocate<float>(blocks * chunks.largest() * tile_floats);
  float* packed_dy = workspace.Allocate<float>(team.size() * slice_floats);

  for (Size chunk = 0; chunk < chunks.count; ++chunk) {
    const Size first_tile = chunks.begin(chunk), tile_count = chunks.size(chunk);
    for (Size piece = 0; piece < pieces.count; ++piece) {
      const Size first_row = pieces.begin(piece), depth = pieces.size(piece);
      const Spans spans = Spans::OfAtMost(depth, 16);
      team.For(blocks * spans.count, [&](Size task, int) {
        const Size block = task / spans.count, span = task % spans.count;
        const Size begin = spans.begin(span), end = spans.begin(span + 1);
        for (Size tile = 0; tile < tile_count; ++tile) {
          const Size input = tiles.begin(first_tile + tile);
          const In from = x.At(first_row, block * weights.inputs + input);
          float* to = packed_x + (block * tile_count + tile) * tile_floats;
          for (Size k = begin; k < end; ++k) {
            for (Size j = 0; j < kDenseTile; j += kLanes) {
              Store(to + k * kDenseTile + j, Load(from[k] + j, weights.inputs - input - j));
            }
          }
        }
      });
      team.For(slices.count(), [&](Size index, int seat) {
        const auto slice = slices[index];
        float* own = packed_dy + seat * slice_floats;
        const In from = dy.At(first_row, slice.feature);
        for (Size k = 0; k < depth; ++k) {
          for (Size j = 0; j < kSlice; j += kLanes) {
            Store(own + k * kSlice + j, Load(from[k] + j, slice.count - j));
          }
        }
        const In next = dy.At(first_row, slices[(index + 1) % slices.count()].feature);
        const Out dw = Out{dvalues, weights.outputs}.At(slice.block * weights.inputs, slice.column);
        for (Size tile = 0; tile < tile_count; ++tile) {
          for (Size k = depth * tile / tile_count; k < depth * (tile + 1) / tile_count; ++k) {
            for (Size j = 0; j < kSlice; j += kLine) Prefetch(next[k], j);
          }
          const Size input = tiles.begin(first_tile + tile), count = tiles.size(first_tile + tile);
          MultiplyDense(count, {packed_x + (slice.block * tile_count + tile) * tile_floats, own,
                                depth, dw.At(input, 0), slice.count, piece > 0, 0, 0});
          if (matrix.kind != Kind::kMasked || piece + 1 < pieces.count) continue;
          for (Size i = input; i < input + count; ++i) {
            const auto row = weights.row(0, i);
            for (Size j = 0; j < slice.count; j += kLanes) {
              const Vec v = Load(dw[i] + j, slice.count - j);
              Store(dw[i] + j, row.Masked(v, slice.column + j), slice.count - j);
            }
          }
        }
      });
    }
  }
}

}  // namespace compressproj::COMPRESSPROJ_ISA
