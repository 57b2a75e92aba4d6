// dx = dy Wᵀ for a sparse W, from the same pattern as the forward product. Each strip scatters
// into a tile, at the inputs of its entries.
#pragma once

#include "base/product.h"
#include "sparse/entries.h"
#include "sparse/tiles.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Adds what W outputs of a strip contribute, from dy[W][kTile], to V vectors of rows of the tile
// dx.
template <int W, int V>
[[gnu::flatten]] inline void Scatter(const Strip& strip, const float* w, const float* dy,
                                     float* dx) {
  constexpr int kChains = W >= 8 ? 2 : 1;
  Vec given[W][V];
  Unroll<W>(
      [&](auto j) { Unroll<V>([&](auto v) { given[j][v] = Load(dy + j * kTile + v * kLanes); }); });
  const std::int32_t* rows = strip.rows;
  const Size count = strip.count, stride = strip.stride;
  for (Size k = 0; k < count; ++k, w += stride) {
    float* p = dx + rows[k] * kTile;
    if constexpr (W >= 8) Prefetch(w, 1024);
    Unroll<V>([&](auto v) {
      Vec sums[kChains];
      sums[0] = Load(p + v * kLanes) + w[0] * given[0][v];
      if constexpr (kChains > 1) sums[1] = w[1] * given[1][v];
      Unroll<W - kChains>(
          [&](auto j) { sums[j % kChains] += w[j + kChains] * given[j + kChains][v]; });
      Store(p + v * kLanes, kChains > 1 ? sums[0] + sums[kChains - 1] : sums[0]);
    });
  }
}

// The panels are cut into one *part* for each seat, and each part sums into tiles of its own. The
// parts are then added in a fixed order, so the bits do not depend on which thread took which.
class SparseTransposed final : public Product {
 public:
  SparseTransposed(Workspace& workspace, const Matrix& matrix)
      : pattern_(workspace, matrix),
        values_(EntryWeights(workspace, pattern_)),
        work_before_(CountWork(workspace)) {}

  // Scratch holds the tiles of one chunk, for each part.
  Size ScratchFloats(Size rows, int seats) const override {
    return Parts(seats) * SparseChunk(pattern_, rows) * pattern_.inputs();
  }

  void Run(Team& team, Size all_rows, In dy, Out dx, Scratch& scratch) const override {
    const Size chunk = SparseChunk(pattern_, all_rows), parts = Parts(team.size());
    const Size inputs = pattern_.inputs(), gap = chunk * inputs;
    float* const sums = scratch.floats;
    for (Size first = 0; first < all_rows; first += chunk) {
      const Size rows = std::min(chunk, all_rows - first), tiles = CeilDiv(rows, kTile);
      WithStripWidth(pattern_.matrix.width, [&](auto width) {
        team.For(parts, [&](Size part, int) {
          Zero(sums + part * gap, tiles * kTile * inputs);
          const Size end = FirstPanel(part + 1, parts);
          for (Size index = FirstPanel(part, parts); index < end; ++index) {
            Multiply<width>(index, dy.At(first, 0), rows, sums + part * gap);
          }
        });
      });
      const Size real = pattern_.matrix.inputs;
      team.For(CeilDiv(real, kPackSpan) * tiles, [&](Size task, int) {
        const Size begin = task / tiles * kPackSpan, row = task % tiles * kTile;
        FromTile({sums + row * inputs + begin * kTile, kTile}, std::min(kTile, rows - row),
                 std::min(kPackSpan, real - begin), dx.At(first + row, begin), parts, gap);
      });
    }
  }

 private:
  Size Parts(int seats) const { return std::min<Size>(seats, pattern_.panels()); }

  // A panel's work is the entries of its strips, and one more for the panel itself.
  const Size* CountWork(Workspace& workspace) const {
    const Size width = StripWidth(pattern_.matrix.width), panels = pattern_.panels();
    Size* before = workspace.Allocate<Size>(panels + 1);
    before[0] = 0;
    for (Size index = 0; index < panels; ++index) {
      const Panel panel = pattern_.panel(index);
      Size work = 1;
      for (Size j = 0; j < panel.count; j += width) work += pattern_.strip(panel, j).count;
      before[index + 1] = before[index] + work;
    }
    return before;
  }

  // The parts get about equally much work.
  Size FirstPanel(Size part, Size parts) const {
    const Size* end = work_before_ + pattern_.panels();
    return std::lower_bound(work_before_, end, CeilDiv(*end * part, parts)) - work_before_;
  }

  template <int W>
  void Multiply(Size index, In dy, Size rows, float* sums) const {
    constexpr int kWidth = std::min(W, kRegisters / 2);
    constexpr int kVectors = 4 * kWidth <= kRegisters ? 2 : 1;
    const Panel panel = pattern_.panel(index);
    const Size next = pattern_.panel(index + 1).feature;
    Strip strips[kPanel / kWidth];
    for (Size j = 0; j < panel.count; j += kWidth) strips[j / kWidth] = pattern_.strip(panel, j);
    alignas(64) float given[kPanel * kTile];
    Zero(given + panel.count * kTile, (kPanel - panel.count) * kTile);
    for (Size row = 0; row < rows; row += kTile) {
      const Size count = std::min(kTile, rows - row), vectors = CeilDiv(count, kLanes);
      ToTile(dy.At(row, panel.feature), count, panel.count, {given, kTile});
      float* tile = sums + row * pattern_.inputs();
      for (Size v = 0; v < vectors; v += kVectors) {
        const Size end = std::min(count, (v + kVectors) * kLanes);
        for (Size r = v * kLanes; r < end; ++r) Prefetch(dy[row + r], next);
        for (Size j = 0; j < panel.count; j += kWidth) {
          const Strip& strip = strips[j / kWidth];
          WithConstant<kVectors>(std::min<Size>(kVectors, vectors - v), [&](auto n) {
            Scatter<kWidth, n>(strip, values_ + strip.offset, given + j * kTile + v * kLanes,
                               tile + v * kLanes);
          });
        }
      }
    }
  }

  const Pattern pattern_;
  const float* const values_;
  const Size* const work_before_;  // For each panel, the work of all those before it.
};

}  // namespace compressproj::COMPRESSPROJ_ISA
