// y = x W or x Wᵀ for a matrix of single weights and many rows, a tall tile at a time.
#pragma once

#include "base/product.h"
#include "sparse/entries.h"
#include "sparse/single_lists.h"
#include "sparse/tall_tiles.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Adds a region's products to sums[target][kTall], for V vectors of rows.
template <int V>
[[gnu::flatten, gnu::noinline]] void GatherRegion(const SingleLists::Region& region,
                                                  const std::uint8_t* source, const float* w,
                                                  const float* window, float* sums) {
  Size k = region.first, ahead = kSources * kTall;
  for (const auto* segment = region.begin; segment != region.end; ++segment, ahead += 2 * kLine) {
    Prefetch(window, ahead), Prefetch(window, ahead + kLine);
    Vec own[V] = {};
    for (const Size end = k + segment->count; k < end; ++k) {
      const float* x = window + source[k] * kTall;
      asm("" : "+r"(x));  // An index register would cost each multiply-add an extra slot.
      Unroll<V>([&](auto v) { own[v] += w[k] * Load(x + v * kLanes); });
    }
    float* to = sums + segment->target * kTall;
    Unroll<V>([&](auto v) { Store(to + v * kLanes, own[v] + Load(to + v * kLanes)); });
  }
}

class SingleProduct final : public Product {
 public:
  SingleProduct(Workspace& workspace, const Matrix& matrix, bool transposed)
      : SingleProduct(workspace, Pattern(workspace, matrix), transposed) {}

  // Scratch holds one tall tile.
  Size ScratchFloats(Size, int) const override { return lists_.sources * kTall; }

  void Run(Team& team, Size all_rows, In x, Out y, Scratch& scratch) const override {
    float* const tile = scratch.floats;
    for (Size row = 0; row < all_rows; row += kTall) {
      const Size rows = std::min(kTall, all_rows - row);
      PackTall(team, x.At(row, 0), rows, lists_.sources, tile);
      team.For(lists_.spans, [&](Size span, int) {
        alignas(64) float sums[kTargets * kTall];
        Zero(sums, lists_.span * kTall);
        WithConstant<kTallVectors>(CeilDiv(rows, kLanes), [&](auto vectors) {
          for (Size window = 0; window < lists_.windows; ++window) {
            GatherRegion<vectors>(lists_.region(span, window), lists_.source, weights_,
                                  tile + window * kSources * kTall, sums);
          }
        });
        const Size first = span * lists_.span;
        FromTile({sums, kTall}, rows, std::min(lists_.span, lists_.targets - first),
                 y.At(row, first));
      });
    }
  }

 private:
  SingleProduct(Workspace& workspace, const Pattern& pattern, bool transposed)
      : lists_(workspace, pattern, transposed) {
    float* weights = workspace.Allocate<float>(pattern.entries());
    const float* values = EntryWeights(workspace, pattern);
    const Spans spans = Spans::OfAtMost(pattern.entries(), 32768);
    workspace.team.For(spans.count, [&](Size span, int) {
      for (Size k = spans.begin(span), end = spans.begin(span + 1); k < end; ++k) {
        weights[k] = values[lists_.place[k]];
      }
    });
    weights_ = weights;
  }

  const SingleLists lists_;
  const float* weights_;  // They are in the order of the lists.
};

}  // namespace compressproj::COMPRESSPROJ_ISA
