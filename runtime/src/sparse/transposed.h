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
  constexpr int kTurns = W >= 8 ? 2 : 1;
  Vec given[W][V];
  Unroll<W>(
      [&](auto j) { Unroll<V>([&](auto v) { given[j][v] = Load(dy + j * kTile + v * kLanes); }); });
  const std::int32_t* rows = strip.rows;
  const Size count = strip.count, stride = strip.stride;
#pragma GCC unroll 2
  for (Size k = 0; k < count; ++k, w += stride) {
    float* p = dx + rows[k] * kTile;
    if constexpr (W >= 8) Prefetch(w, 1024);
    Vec sums[kTurns][V];
    Unroll<V>([&](auto v) { sums[0][v] = Load(p + v * kLanes); });
    Unroll<W>([&](auto j) {
      Unroll<V>([&](auto v) {
        const Vec term = w[j] * given[j][v];
        sums[j % kTurns][v] = j == 1 && kTurns > 1 ? term : sums[j % kTurns][v] + term;
      });
    });
    // The stores come last. One between the multiply-adds would have the weights read again.
    Unroll<V>([&](auto v) {
      Store(p + v * kLanes, kTurns > 1 ? sums[0][v] + sums[kTurns - 1][v] : sums[0][v]);
    });
  }
}

// A task takes one chunk of the rows through one *part* of the panels, and sums into tiles of its
// own. With many rows there is one part, so no thread depends on another. With too few chunks for
// the seats, the parts' sums are added afterwards, in a fixed order.
class SparseTransposed final : public Product {
 public:
  SparseTransposed(Workspace& workspace, const Matrix& matrix)
      : pattern_(workspace, matrix),
        values_(EntryWeights(workspace, pattern_)),
        work_before_(CountWork(workspace)) {}

  // Scratch holds the tiles of one chunk for each seat, or with several parts for each task.
  Size ScratchFloats(Size rows, int seats) const override {
    const Tasks tasks = Cut(rows, seats);
    return (tasks.parts > 1 ? tasks.count() : seats) * ChunkFloats(tasks);
  }

  void Run(Team& team, Size rows, In dy, Out dx, Scratch& scratch) const override {
    const Tasks tasks = Cut(rows, team.size());
    const Size parts = tasks.parts, gap = ChunkFloats(tasks), inputs = pattern_.matrix.inputs;
    const auto first_row = [&](Size chunk) {
      return std::min(rows, tasks.chunks.begin(chunk) * kTile);
    };
    const auto write = [&](Size chunk, const float* sums, Size begin, Size end) {
      for (Size row = first_row(chunk); row < first_row(chunk + 1); row += kTile) {
        FromTile({sums + begin * kTile, kTile}, std::min(kTile, rows - row), end - begin,
                 dx.At(row, begin), parts, gap);
        sums += kTile * pattern_.inputs();
      }
    };
    team.For(tasks.count(), [&](Size task, int seat) {
      const Size chunk = task / parts, part = task % parts, first = first_row(chunk);
      float* sums = scratch.floats + (parts > 1 ? task : seat) * gap;
      Zero(sums, tasks.chunks.size(chunk) * kTile * pattern_.inputs());
      WithStripWidth(pattern_.matrix.width, [&](auto width) {
        for (Size index = FirstPanel(part, parts), end = FirstPanel(part + 1, parts); index < end;
             ++index) {
          Multiply<width>(index, dy.At(first, 0), first_row(chunk + 1) - first, sums);
        }
      });
      if (parts == 1) write(chunk, sums, 0, inputs);
    });
    if (parts == 1) return;
    team.For(CeilDiv(inputs, kPackSpan) * tasks.chunks.count, [&](Size task, int) {
      const Size begin = task / tasks.chunks.count * kPackSpan, chunk = task % tasks.chunks.count;
      write(chunk, scratch.floats + chunk * parts * gap, begin,
            std::min(inputs, begin + kPackSpan));
    });
  }

 private:
  struct Tasks {
    Spans chunks;  // They cut the tiles.
    Size parts;

    Size count() const { return chunks.count * parts; }
  };

  Tasks Cut(Size rows, int seats) const {
    const Size tiles = CeilDiv(rows, kTile), most = SparseChunk(pattern_, rows) / kTile;
    if (tiles >= 4 * seats || tiles > most * seats) {
      return {{tiles, std::min(tiles, RoundUp(CeilDiv(tiles, most), seats))}, 1};
    }
    // A last tile that is half empty would leave its thread waiting.
    const Size even = CeilDiv(rows, kLanes) % 2 ? 1 : std::gcd(tiles, Size{seats});
    const Size chunks = even * CeilDiv(tiles / even, most);
    return {{tiles, chunks}, std::min(seats / even, pattern_.panels())};
  }

  Size ChunkFloats(const Tasks& tasks) const {
    return tasks.chunks.largest() * kTile * pattern_.inputs();
  }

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
    const Panel panel = pattern_.panel(index);
    const Size next = pattern_.panel(index + 1).feature;
    Strip strips[kPanel / W];
    for (Size j = 0; j < panel.count; j += W) strips[j / W] = pattern_.strip(panel, j);
    alignas(64) float given[kPanel * kTile];
    Zero(given + panel.count * kTile, (kPanel - panel.count) * kTile);
    for (Size row = 0; row < rows; row += kTile) {
      const Size count = std::min(kTile, rows - row);
      ToTile(dy.At(row, panel.feature), count, panel.count, {given, kTile});
      for (Size r = 0; r < count; ++r) Prefetch(dy[row + r], next);
      float* tile = sums + row * pattern_.inputs();
      WithConstant<2>(CeilDiv(count, kLanes), [&](auto vectors) {
        // The values of dy that a pass holds take half of the registers.
        constexpr int kWidth = std::min<int>(W, (kRegisters == 32 ? 16 : 8) / vectors);
        for (Size j = 0; j < panel.count; j += kWidth) {
          const Strip& strip = strips[j / W];
          Scatter<kWidth, vectors>(strip, values_ + strip.offset + j % W, given + j * kTile, tile);
        }
      });
    }
  }

  const Pattern pattern_;
  const float* const values_;
  const Size* const work_before_;  // For each panel, the work of all those before it.
};

}  // namespace compressproj::COMPRESSPROJ_ISA
