// y = x W or x Wᵀ for a matrix of single weights and many rows, a tall tile at a time.
#pragma once

#include "base/product.h"
#include "sparse/single_lists.h"
#include "sparse/tall_tiles.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Adds a region's products to sums[target], for V vectors of rows. Meanwhile it prefetches `next`.
// With few vectors, the entries take turns among some sums, so that no multiply-add waits.
template <int V>
[[gnu::flatten, gnu::noinline]] void GatherRegion(const SingleLists::Region region,
                                                  const std::uint16_t* source, const float* w,
                                                  const float* window, const float* next,
                                                  Out sums) {
  constexpr int kTurns = V > 4 ? 1 : V > 1 ? 2 : 4;
  source += region.first, w += region.first;
  Size ahead = 0;
  for (const auto* segment = region.begin; segment != region.end; ++segment, ahead += 2 * kLine) {
    Prefetch(next, ahead), Prefetch(next, ahead + kLine);
    Vec own[kTurns][V] = {};
    const auto add = [&](auto turn) {
      const float* x = window + *source++;
      asm("" : "+r"(x));  // An index register would cost each multiply-add an extra slot.
      Unroll<V>([&](auto v) { own[turn][v] += *w * Load(x + v * kLanes); });
      ++w;
    };
    Size left = segment->count;
    for (; left >= kTurns; left -= kTurns) Unroll<kTurns>(add);
    for (; left > 0; --left) add(std::integral_constant<int, 0>{});
    float* to = sums[segment->target];
    Unroll<V>([&](auto v) {
      Unroll<kTurns - 1>([&](auto turn) { own[0][v] += own[turn + 1][v]; });
      Store(to + v * kLanes, own[0][v] + Load(to + v * kLanes));
    });
  }
}

class SingleProduct final : public Product {
 public:
  SingleProduct(Workspace& workspace, const Matrix& matrix, const Usage& usage)
      : plan_(SingleLists::Of(workspace, matrix, usage.transposed, TallRows(usage.rows))),
        groups_(usage.transposed ? matrix.groups : 1),
        weights_(workspace.Allocate<float>(lists_.entries)) {
    ForEachSingle(workspace.team, lists_, matrix.values,
                  [&](Size k, Size place) { weights_[k] = matrix.values[place]; });
  }

  // Scratch holds one tall tile.
  Size ScratchFloats(Size, int) const override { return lists_.sources * lists_.tall; }

  void Run(Team& team, Size all_rows, In x, Out y, Scratch& scratch) const override {
    const Out tile{scratch.floats, lists_.tall};
    for (Size row = 0; row < all_rows; row += lists_.tall) {
      const Size rows = std::min(lists_.tall, all_rows - row);
      PackTall(team, x.At(row, 0), rows, lists_.sources, groups_, tile);
      team.For(lists_.spans,
               [&](Size task, int) { Multiply(lists_.order[task], rows, tile, y.At(row, 0)); });
    }
  }

 private:
  void Multiply(Size span, Size rows, In tile, Out y) const {
    alignas(64) float memory[kTargets * kTall];
    const Out sums{memory, lists_.tall};
    Zero(memory, lists_.span * lists_.tall);
    WithConstant<kTallVectors>(CeilDiv(rows, kLanes), [&](auto vectors) {
      for (Size w = 0; w < lists_.windows; ++w) {
        const float* next = tile[(w + 1) % lists_.windows * lists_.window];
        GatherRegion<vectors>(lists_.region(span, w), lists_.source, weights_,
                              tile[w * lists_.window], next, sums);
      }
    });
    const Size first = span * lists_.span;
    FromTile(sums, rows, std::min(lists_.span, lists_.targets - first), y.At(0, first));
  }

  const std::shared_ptr<const SingleLists> plan_;
  const SingleLists& lists_ = *plan_;
  const Size groups_;  // Those of the sources.
  float* const weights_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
