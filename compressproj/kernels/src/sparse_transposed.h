// dx = dy Wᵀ for a sparse W, from the same layout as the forward product.
#pragma once

#include "sparse_product.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Adds the part of a strip's W outputs, dy[W][kTile], to V vectors of rows of the tile dx.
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

// The panels are cut into parts, each of which sums into tiles of its own. The parts are then
// added in a fixed order, so the bits do not depend on which thread took which.
class SparseTransposed : public Product {
 public:
  SparseTransposed(Workspace& workspace, const Matrix& matrix, Size rows)
      : team_(workspace.team),
        pattern_(workspace, matrix),
        values_(pattern_.Values(workspace)),
        rows_(rows),
        chunk_(SparseChunk(pattern_, rows)),
        parts_(std::min<Size>(team_.size(), pattern_.panels())),
        sums_(workspace.Allocate<float>(parts_ * chunk_ * pattern_.inputs())),
        bounds_(workspace.Allocate<Size>(parts_ + 1)) {
    Balance();
  }

  void Run(In dy, Out dx) override {
    const Size inputs = pattern_.inputs(), gap = chunk_ * inputs;
    for (Size first = 0; first < rows_; first += chunk_) {
      const Size rows = std::min(chunk_, rows_ - first), tiles = CeilDiv(rows, kTile);
      WithStripWidth(pattern_.matrix.width, [&](auto width) {
        team_.For(parts_, [&](Size part, int) {
          Zero(sums_ + part * gap, tiles * kTile * inputs);
          for (Size index = bounds_[part]; index < bounds_[part + 1]; ++index) {
            Multiply<width>(index, dy.At(first, 0), rows, sums_ + part * gap);
          }
        });
      });
      const Size real = pattern_.matrix.inputs;
      team_.For(CeilDiv(real, kPackRun) * tiles, [&](Size task, int) {
        const Size begin = task / tiles * kPackRun, row = task % tiles * kTile;
        FromTile({sums_ + row * inputs + begin * kTile, kTile}, std::min(kTile, rows - row),
                 std::min(kPackRun, real - begin), dx.At(first + row, begin), parts_, gap);
      });
    }
  }

 private:
  // Gives the parts about equally many weights.
  void Balance() {
    const Size width = StripWidth(pattern_.matrix.width), panels = pattern_.panels();
    const auto weight = [&](Size index) {
      const Panel panel = pattern_.panel(index);
      Size entries = 1;
      for (Size j = 0; j < panel.count; j += width) entries += pattern_.strip(panel, j).count;
      return entries;
    };
    Size total = 0;
    for (Size index = 0; index < panels; ++index) total += weight(index);
    for (Size part = 0, index = 0, seen = 0; part <= parts_; bounds_[part++] = index) {
      while (seen * parts_ < total * part) seen += weight(index++);
    }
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

  Team& team_;
  const Pattern pattern_;
  const float* const values_;
  const Size rows_, chunk_, parts_;
  float* const sums_;
  Size* const bounds_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
