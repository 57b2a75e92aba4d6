// y = x W for a sparse W. Each strip gathers the inputs of its entries from a tile.
#pragma once

#include "base/product.h"
#include "sparse/entries.h"
#include "sparse/tiles.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr int kWideRows = 3 * kRegisters / 4 / kPanelVectors;

// Multiplies R rows of a tile by a wide strip. The lanes are outputs, so no row is padding.
template <int R>
[[gnu::flatten, gnu::noinline]] void GatherWide(const Strip& strip, const float* values,
                                                const float* tile, Out y, Size columns) {
  Vec sums[R][kPanelVectors] = {};
  Unroll<R>([&](auto r) { Prefetch(y[r]); });
  const float* w = values + strip.offset;
  for (Size k = 0; k < strip.count; ++k, w += strip.stride) {
    const float* x = tile + strip.rows[k] * kTile;
    Prefetch(w, 1024);
    Unroll<kPanelVectors>([&](auto j) {
      const Vec weights = Load(w + j * kLanes);
      Unroll<R>([&](auto r) { sums[r][j] += x[r] * weights; });
    });
  }
  Unroll<R>([&](auto r) {
    Unroll<kPanelVectors>(
        [&](auto j) { Store(y[r] + j * kLanes, sums[r][j], columns - j * kLanes); });
  });
}

// Multiplies V vectors of rows by W outputs of a strip, into to[W][kTile]. The lanes are rows.
// Entries take turns among a few sums, so that no multiply-add waits for the last.
template <int W, int V>
[[gnu::flatten]] inline void GatherNarrow(const Strip& strip, const float* values,
                                          const float* tile, float* to) {
  constexpr int kTurns = std::clamp(8 / (W * V), 1, 4);
  Vec sums[kTurns][W][V] = {};
  const float* w = values + strip.offset;
  const auto add = [&](Size k, auto turn) {
    const float* x = tile + strip.rows[k] * kTile;
    if constexpr (W >= 8) Prefetch(w, 1024);
    Unroll<V>([&](auto v) {
      const Vec inputs = Load(x + v * kLanes);
      Unroll<W>([&](auto j) { sums[turn][j][v] += w[j] * inputs; });
    });
    w += strip.stride;
  };
  Size k = 0;
#pragma GCC unroll 2
  for (; k + kTurns <= strip.count; k += kTurns) Unroll<kTurns>([&](auto c) { add(k + c, c); });
  for (; k < strip.count; ++k) add(k, std::integral_constant<int, 0>{});
  Unroll<W>([&](auto j) {
    Unroll<V>([&](auto v) {
      Unroll<kTurns - 1>([&](auto c) { sums[0][j][v] += sums[c + 1][j][v]; });
      Store(to + j * kTile + v * kLanes, sums[0][j][v]);
    });
  });
}

class SparseProduct final : public Product {
 public:
  SparseProduct(Workspace& workspace, const Matrix& matrix)
      : pattern_(workspace, matrix), values_(EntryWeights(workspace, pattern_)) {}

  // Scratch holds the tiles of one chunk.
  Size ScratchFloats(Size rows, int) const override {
    return SparseChunk(pattern_, rows) * pattern_.inputs();
  }

  void Run(Team& team, Size all_rows, In x, Out y, Scratch& scratch) const override {
    const Size chunk = SparseChunk(pattern_, all_rows), panels = pattern_.panels();
    const Spans spans = Spans::OfAtMost(panels, std::clamp<Size>(panels / (8 * team.size()), 1, 8));
    for (Size first = 0; first < all_rows; first += chunk) {
      const Size rows = std::min(chunk, all_rows - first);
      FillTiles(team, x.At(first, 0), rows, scratch.floats);
      WithStripWidth(pattern_.matrix.width, [&](auto width) {
        const auto task = [&](Size span, int) {
          for (Size index = spans.begin(span); index < spans.begin(span + 1); ++index) {
            const Panel panel = pattern_.panel(index);
            Multiply<width>(panel, rows, scratch.floats, y.At(first, panel.feature));
          }
        };
        team.For(spans.count, task, scratch.Turn());
      });
    }
  }

 private:
  void FillTiles(Team& team, In x, Size rows, float* tiles) const {
    const Size inputs = pattern_.inputs();
    const Size spans = CeilDiv(inputs, kPackSpan);
    team.For(CeilDiv(rows, kTile) * spans, [&](Size task, int) {
      const Size row = task / spans * kTile;
      PackSparseInputs(pattern_, x.At(row, 0), std::min(kTile, rows - row), task % spans,
                       {tiles + row * inputs, kTile});
    });
  }

  template <int W>
  void Multiply(const Panel& panel, Size rows, const float* tiles, Out y) const {
    Strip strips[kPanel / W] = {};  // Those past the panel's end stay empty.
    for (Size j = 0; j < panel.count; j += W) strips[j / W] = pattern_.strip(panel, j);
    const Size inputs = pattern_.inputs();
    alignas(64) float sums[kPanel * kTile];
    for (Size row = 0; row < rows; row += kTile) {
      const Size count = std::min(kTile, rows - row);
      const float* tile = tiles + row * inputs;
      if (W == kPanel && count < kTile) {
        const Spans passes = Spans::OfAtMost(count, kWideRows);
        for (Size pass = 0, r = 0; pass < passes.count; r += passes.size(pass++)) {
          WithConstant<kWideRows>(passes.size(pass), [&](auto size) {
            GatherWide<size>(strips[0], values_, tile + r, y.At(row + r, 0), panel.count);
          });
        }
      } else {
        constexpr int kWidth = std::min(W, kRegisters == 32 ? 8 : 4);
        for (Size j = 0; j < kPanel; j += kWidth) {
          for (Size r = count * j / kPanel; r < count * (j + kWidth) / kPanel; ++r)
            Prefetch(y[row + r]);
          WithConstant<2>(CeilDiv(count, kLanes), [&](auto vectors) {
            GatherNarrow<kWidth, vectors>(strips[j / W], values_ + j % W, tile, sums + j * kTile);
          });
        }
        FromTile({sums, kTile}, count, panel.count, y.At(row, 0));
      }
    }
  }

  const Pattern pattern_;
  const float* const values_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
