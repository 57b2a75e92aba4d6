// The three products of a matrix of single weights with many rows, a tall tile at a time.
#pragma once

#include "single_lists.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr int kTallVectors = 8;
constexpr Size kTall = kTallVectors * kLanes;  // rows in a tile

// Making the lists pays from a few tiles on. With AVX-512 these kernels have not been timed.
inline bool SuitsTallTiles(const Matrix& matrix, Size rows, Size calls) {
  return kLanes == 8 && matrix.height == 1 && matrix.width == 1 && rows >= kTall / 2 &&
         rows * calls >= 4 * kTall;
}

inline void PackTall(Team& team, In x, Size rows, Size features, float* tile) {
  team.For(CeilDiv(features, kPackRun), [&](Size run, int) {
    const Size first = run * kPackRun;
    ToTile(x.At(0, first), rows, std::min(kPackRun, features - first),
           {tile + first * kTall, kTall});
  });
}

// Adds a region's products to sums[target][kTall], for V vectors of rows.
template <int V>
[[gnu::flatten, gnu::noinline]] void GatherRegion(const SingleLists::Region& region,
                                                  const std::uint8_t* source, const float* w,
                                                  const float* block, float* sums) {
  Size k = region.first, ahead = kSources * kTall;
  for (const auto* segment = region.begin; segment != region.end; ++segment, ahead += 2 * kLine) {
    Prefetch(block, ahead), Prefetch(block, ahead + kLine);
    Vec own[V] = {};
    for (const Size end = k + segment->count; k < end; ++k) {
      const float* x = block + source[k] * kTall;
      asm("" : "+r"(x));  // An index register would cost each multiply-add an extra slot.
      Unroll<V>([&](auto v) { own[v] += w[k] * Load(x + v * kLanes); });
    }
    float* to = sums + segment->target * kTall;
    Unroll<V>([&](auto v) { Store(to + v * kLanes, own[v] + Load(to + v * kLanes)); });
  }
}

// Adds, for each entry of a region, the sum over the rows of x[source] * dy[target].
template <int V>
[[gnu::flatten, gnu::noinline]] void SumRegion(const SingleLists::Region& region,
                                               const std::uint8_t* source, const float* block,
                                               const float* dy, float* dw) {
  Vec pending[kSources + 4 * kLanes] = {};  // one vector an entry, whose lanes are yet to be summed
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
      const float* x = block + source[k] * kTall;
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

class SingleProduct : public Product {
 public:
  SingleProduct(Workspace& workspace, const Matrix& matrix, bool transposed, Size rows)
      : SingleProduct(workspace, Pattern(workspace, matrix), transposed, rows) {}

  void Run(In x, Out y) override {
    for (Size row = 0; row < rows_; row += kTall) {
      const Size rows = std::min(kTall, rows_ - row);
      PackTall(team_, x.At(row, 0), rows, lists_.sources, tile_);
      team_.For(lists_.runs, [&](Size run, int) {
        alignas(64) float sums[kTargets * kTall];
        Zero(sums, lists_.run * kTall);
        WithConstant<kTallVectors>(CeilDiv(rows, kLanes), [&](auto vectors) {
          for (Size block = 0; block < lists_.blocks; ++block) {
            GatherRegion<vectors>(lists_.region(run, block), lists_.source, weights_,
                                  tile_ + block * kSources * kTall, sums);
          }
        });
        const Size first = run * lists_.run;
        FromTile({sums, kTall}, rows, std::min(lists_.run, lists_.targets - first),
                 y.At(row, first));
      });
    }
  }

 private:
  SingleProduct(Workspace& workspace, const Pattern& pattern, bool transposed, Size rows)
      : team_(workspace.team),
        lists_(workspace, pattern, transposed),
        rows_(rows),
        weights_(workspace.Allocate<float>(pattern.entries())),
        tile_(workspace.Allocate<float>(lists_.sources * kTall)) {
    const float* values = pattern.Values(workspace);
    const Runs runs = Runs::OfAtMost(pattern.entries(), 32768);
    team_.For(runs.count, [&](Size run, int) {
      for (Size k = runs.begin(run), end = runs.begin(run + 1); k < end; ++k)
        weights_[k] = values[lists_.place[k]];
    });
  }

  Team& team_;
  const SingleLists lists_;
  const Size rows_;
  float *const weights_, *const tile_;
};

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
    workspace.team.For(lists.runs, [&](Size run, int) {
      alignas(64) float given[kTargets * kTall];
      const Size first = run * lists.run;
      ToTile(dy.At(row, first), rows, std::min(lists.run, lists.targets - first), {given, kTall});
      WithConstant<kTallVectors>(CeilDiv(rows, kLanes), [&](auto vectors) {
        for (Size block = 0; block < lists.blocks; ++block) {
          SumRegion<vectors>(lists.region(run, block), lists.source,
                             tile + block * kSources * kTall, given, sums);
        }
      });
    });
  }
  float* dvalues = matrix.kind == Kind::kMasked ? workspace.Allocate<float>(entries) : result;
  for (Size k = 0; k < entries; ++k) dvalues[lists.place[k]] = sums[k];
  if (matrix.kind == Kind::kMasked) pattern.Scatter(dvalues, result);
}

}  // namespace compressproj::COMPRESSPROJ_ISA
