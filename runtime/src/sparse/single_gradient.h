// The weight gradient of a matrix of single weights, over many rows, a tall tile at a time.
#pragma once

#include "sparse/single_lists.h"
#include "sparse/tall_tiles.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Adds, for each entry of a region, the sum over the rows of x[source] * dy[target].
template <int V>
[[gnu::flatten, gnu::noinline]] void SumRegion(const SingleLists::Region& region,
                                               const std::uint16_t* source, const float* window,
                                               In dy, float* dw) {
  // Each entry leaves a vector here. `settle` sums their lanes, kLanes entries at a time.
  Vec pending[kSources + 4 * kLanes] = {};
  Size k = region.first, done = k;
  const auto settle = [&] {
    for (Vec* v = pending; done < k; done += kLanes, v += kLanes) {
      Vec some[kLanes];
      Unroll<kLanes>([&](auto i) { some[i] = v[i]; });
      const Vec totals = SumEach<kLanes>(some);
      if (k - done < kLanes && v != pending)
        return Unroll<kLanes>([&](auto i) { pending[i] = v[i]; });
      Store(dw + done, totals + Load(dw + done, k - done), k - done);
    }
    done = k;
  };
  for (const auto* segment = region.begin; segment != region.end; ++segment) {
    Vec given[V];
    Unroll<V>([&](auto v) { given[v] = Load(dy[segment->target] + v * kLanes); });
    for (const Size end = k + segment->count; k < end; ++k) {
      const float* x = window + source[k];
      asm("" : "+r"(x));
      Vec sums[2] = {};
      Unroll<V>([&](auto v) {
        const Vec input = Load(x + v * kLanes);
        sums[v % 2] = v < 2 ? input * given[v] : sums[v % 2] + input * given[v];
      });
      pending[k - done] = sums[0] + sums[1];
    }
    if (k - done >= 3 * kLanes) settle();
  }
  while (done < k) settle();
}

inline void SingleGradient(Workspace& workspace, const Matrix& matrix, Size all_rows, In x, In dy,
                           float* result) {
  const auto plan = SingleLists::Of(workspace, matrix, false, TallRows(all_rows));
  const SingleLists& lists = *plan;
  float* sums = workspace.Allocate<float>(lists.entries);
  const Out tile{workspace.Allocate<float>(matrix.inputs * lists.tall), lists.tall};
  Zero(sums, lists.entries);
  for (Size row = 0; row < all_rows; row += lists.tall) {
    const Size rows = std::min(lists.tall, all_rows - row);
    PackTall(workspace.team, x.At(row, 0), rows, matrix.inputs, 1, tile);
    workspace.team.For(lists.spans, [&](Size span, int) {
      alignas(64) float memory[kTargets * kTall];
      const Out given{memory, lists.tall};
      const Size first = span * lists.span;
      ToTile(dy.At(row, first), rows, std::min(lists.span, lists.targets - first), given);
      WithConstant<kTallVectors>(CeilDiv(rows, kLanes), [&](auto vectors) {
        for (Size w = 0; w < lists.windows; ++w) {
          SumRegion<vectors>(lists.region(span, w), lists.source, tile[w * lists.window], given,
                             sums);
        }
      });
    });
  }
  ForEachSingle(workspace.team, lists, result,
                [&](Size k, Size place) { result[place] = sums[k]; });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
