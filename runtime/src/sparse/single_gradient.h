// The weight gradient of a matrix of single weights, over many rows, a tall tile at a time.
#pragma once

#include "sparse/entries.h"
#include "sparse/single_lists.h"
#include "sparse/tall_tiles.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Adds, for each entry of a region, the sum over the rows of x[source] * dy[target].
template <int V>
[[gnu::flatten, gnu::noinline]] void SumRegion(const SingleLists::Region& region,
                                               const std::uint8_t* source, const float* window,
                                               const float* dy, float* dw) {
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
    Unroll<V>([&](auto v) { given[v] = Load(dy + segment->target * kTall + v * kLanes); });
    for (const Size end = k + segment->count; k < end; ++k) {
      const float* x = window + source[k] * kTall;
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
  const Pattern pattern(workspace, matrix);
  const SingleLists lists(workspace, pattern, false);
  const Size entries = pattern.entries();
  float* sums = workspace.Allocate<float>(entries);
  float* tile = workspace.Allocate<float>(matrix.inputs * kTall);
  Zero(sums, entries);
  for (Size row = 0; row < all_rows; row += kTall) {
    const Size rows = std::min(kTall, all_rows - row);
    PackTall(workspace.team, x.At(row, 0), rows, matrix.inputs, tile);
    workspace.team.For(lists.spans, [&](Size span, int) {
      alignas(64) float given[kTargets * kTall];
      const Size first = span * lists.span;
      ToTile(dy.At(row, first), rows, std::min(lists.span, lists.targets - first), {given, kTall});
      WithConstant<kTallVectors>(CeilDiv(rows, kLanes), [&](auto vectors) {
        for (Size window = 0; window < lists.windows; ++window) {
          SumRegion<vectors>(lists.region(span, window), lists.source,
                             tile + window * kSources * kTall, given, sums);
        }
      });
    });
  }
  float* dvalues = matrix.kind == Kind::kMasked ? workspace.Allocate<float>(entries) : result;
  for (Size k = 0; k < entries; ++k) dvalues[lists.place[k]] = sums[k];
  if (matrix.kind == Kind::kMasked) SpreadEntries(workspace.team, pattern, dvalues, result);
}

}  // namespace compressproj::COMPRESSPROJ_ISA
