// y = x W for a sparse W.
#pragma once

#include "pattern.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kTile = 2 * kLanes;  // rows of x in a tile
constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kWideRows = 3 * kRegisters / 4 / kPanelVectors;

// A strip as wide as a panel, and part of a tile: its outputs are the vector, so that no row is
// padding.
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

// A strip of W outputs: V vectors of rows. Writes to[W][kTile].
template <int W, int V>
[[gnu::flatten]] inline void GatherNarrow(const Strip& strip, const float* values,
                                          const float* tile, float* to) {
  constexpr int kChains = std::clamp(8 / (W * V), 1, 4);  // enough sums to hide their latency
  Vec sums[kChains][W][V] = {};
  const float* w = values + strip.offset;
  const auto add = [&](Size k, auto chain) {
    const float* x = tile + strip.rows[k] * kTile;
    if constexpr (W >= 8) Prefetch(w, 1024);
    Unroll<V>([&](auto v) {
      const Vec inputs = Load(x + v * kLanes);
      Unroll<W>([&](auto j) { sums[chain][j][v] += w[j] * inputs; });
    });
    w += strip.stride;
  };
  Size k = 0;
  for (; k + kChains <= strip.count; k += kChains) Unroll<kChains>([&](auto c) { add(k + c, c); });
  for (; k < strip.count; ++k) add(k, std::integral_constant<int, 0>{});
  Unroll<W>([&](auto j) {
    Unroll<V>([&](auto v) {
      Unroll<kChains - 1>([&](auto c) { sums[0][j][v] += sums[c + 1][j][v]; });
      Store(to + j * kTile + v * kLanes, sums[0][j][v]);
    });
  });
}

// The rows that go through the weights together: whole tiles that fit the cache.
inline Size SparseChunk(const Pattern& pattern, Size rows) {
  const Size tiles = std::clamp<Size>(kCacheFloats / (pattern.inputs() * kTile), 1, 8);
  return std::min(tiles * kTile, RoundUp(rows, kTile));
}

class SparseProduct : public Product {
 public:
  SparseProduct(Workspace& workspace, const Matrix& matrix, Size rows)
      : team_(workspace.team),
        pattern_(workspace, matrix),
        values_(pattern_.Values(workspace)),
        rows_(rows),
        chunk_(SparseChunk(pattern_, rows)),
        x_(workspace.Allocate<float>(chunk_ * pattern_.inputs())) {}

  void Run(In x, Out y) override {
    for (Size first = 0; first < rows_; first += chunk_) {
      const Size rows = std::min(chunk_, rows_ - first);
      Pack(x.At(first, 0), rows);
      backwards_ = !backwards_;  // Begin with the weights that the last pass left in the cache.
      const Runs runs = Runs::OfAtMost(
          pattern_.panels(), std::clamp<Size>(pattern_.panels() / (8 * team_.size()), 1, 8));
      WithStripWidth(pattern_.matrix.width, [&](auto width) {
        const auto task = [&](Size run, int) {
          for (Size index = runs.begin(run); index < runs.begin(run + 1); ++index) {
            const Panel panel = pattern_.panel(index);
            Multiply<width>(panel, rows, y.At(first, panel.feature));
          }
        };
        team_.For(runs.count, task, backwards_);
      });
    }
  }

 private:
  void Pack(In x, Size rows) {
    const Size inputs = pattern_.inputs();
    const Size runs = CeilDiv(inputs, kPackRun);
    team_.For(CeilDiv(rows, kTile) * runs, [&](Size task, int) {
      const Size row = task / runs * kTile;
      PackSparseInputs(pattern_, x.At(row, 0), std::min(kTile, rows - row), task % runs,
                       {x_ + row * inputs, kTile});
    });
  }

  template <int W>
  void Multiply(const Panel& panel, Size rows, Out y) const {
    Strip strips[kPanel / W] = {};  // Those past the panel's end stay empty.
    for (Size j = 0; j < panel.count; j += W) strips[j / W] = pattern_.strip(panel, j);
    const Size inputs = pattern_.inputs();
    alignas(64) float sums[kPanel * kTile];
    for (Size row = 0; row < rows; row += kTile) {
      const Size count = std::min(kTile, rows - row);
      const float* tile = x_ + row * inputs;
      if (W == kPanel && count < kTile) {
        const Runs passes = Runs::OfAtMost(count, kWideRows);
        for (Size pass = 0, r = 0; pass < passes.count; r += passes.size(pass++)) {
          WithConstant<kWideRows>(passes.size(pass), [&](auto size) {
            GatherWide<size>(strips[0], values_, tile + r, y.At(row + r, 0), panel.count);
          });
        }
      } else {
        constexpr int kWidth = std::min(W, kRegisters / 4);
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

  Team& team_;
  const Pattern pattern_;
  const float* const values_;
  const Size rows_, chunk_;
  float* const x_;
  bool backwards_ = false;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
