// Single weights, regrouped so that the rows that they multiply stay in the first-level cache.
#pragma once

#include "pattern.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kSources = 96;   // in a block: 24 kB of a tile of 64 rows
constexpr Size kTargets = 256;  // the most in a run

// Sources are the inputs of the product and targets its outputs, so a transposed product swaps
// them. A region holds the entries that join one block of sources to one run of targets. Within
// it, a segment holds those of one target.
class SingleLists {
 public:
  struct Segment {
    std::uint8_t target, count;
  };

  // Its segments are sorted by length, which lets the processor predict where each ends.
  struct Region {
    const Segment *begin, *end;
    Size first;  // entry
  };

  SingleLists(Workspace& workspace, const Pattern& pattern, bool transposed)
      : sources(transposed ? pattern.matrix.outputs : pattern.matrix.inputs),
        targets(transposed ? pattern.matrix.inputs : pattern.matrix.outputs),
        run(RunLength(targets, workspace.team.size())),
        runs(CeilDiv(targets, run)),
        blocks(CeilDiv(sources, kSources)),
        source(workspace.Allocate<std::uint8_t>(pattern.entries())),
        place(workspace.Allocate<std::int32_t>(pattern.entries())),
        regions_(workspace.Allocate<Region>(runs * blocks)),
        segments_(workspace.Allocate<Segment>(runs * blocks * run)) {
    std::int32_t* cells = workspace.Allocate<std::int32_t>(runs * blocks * run);
    std::atomic<bool> distinct{true};
    workspace.team.For(transposed ? blocks : runs, [&](Size slab, int) {
      if (!(transposed ? List<true>(pattern, slab, cells) : List<false>(pattern, slab, cells)))
        distinct = false;
    });
    Require(distinct, "A sparse matrix lists a weight more than once.");
  }

  const Region& region(Size which_run, Size block) const {
    return regions_[which_run * blocks + block];
  }

  const Size sources, targets, run, runs, blocks;
  std::uint8_t* const source;  // of each entry, within its block
  std::int32_t* const place;   // of each entry, among the pattern's

 private:
  static Size RunLength(Size targets, Size threads) {
    return RoundUp(CeilDiv(targets, RoundUp(CeilDiv(targets, kTargets), threads)), kLanes);
  }

  // A counting sort of one slab of the pattern's columns: a run, or if transposed a block.
  template <bool kTransposed>
  bool List(const Pattern& pattern, Size slab, std::int32_t* all_cells) {
    const Size width = kTransposed ? kSources : run, parts = kTransposed ? runs : blocks;
    const Size begin = slab * width, end = std::min(begin + width, pattern.matrix.outputs);
    std::int32_t* cells = all_cells + slab * parts * run;
    const auto each = [&](const auto& f) {
      for (Size column = begin; column < end; ++column) {
        const Strip strip = pattern.column(column);
        for (Size k = 0; k < strip.count; ++k) {
          const std::uint32_t row = strip.rows[k], block = row / std::uint32_t{kSources};
          f(cells[kTransposed ? row : block * run + column - begin],
            kTransposed ? column - begin : row - block * kSources, strip.offset + k);
        }
      }
    };
    std::fill_n(cells, parts * run, 0);
    each([](std::int32_t& count, Size, Size) { ++count; });
    if (*std::max_element(cells, cells + parts * run) > kSources) return false;
    for (Size part = 0, first = pattern.column(begin).offset; part < parts; ++part) {
      const Size index = kTransposed ? part * blocks + slab : slab * blocks + part;
      first = Order(index, first, cells + part * run);
    }
    each([&](std::int32_t& next, Size from, Size entry) {
      source[next] = from;
      place[next++] = entry;
    });
    return true;
  }

  // Fills one region, and turns its targets' counts into their first entries.
  Size Order(Size index, Size first, std::int32_t* cells) {
    Size starts[kSources + 2] = {};
    for (Size target = 0; target < run; ++target) ++starts[cells[target] + 1];
    const Size empty = starts[1];
    std::partial_sum(starts, starts + kSources + 2, starts);
    Segment* segments = segments_ + index * run;
    for (Size target = 0; target < run; ++target) {
      segments[starts[cells[target]]++] = {std::uint8_t(target), std::uint8_t(cells[target])};
    }
    regions_[index] = {segments + empty, segments + run, first};
    for (Size i = empty; i < run; first += segments[i++].count) cells[segments[i].target] = first;
    return first;
  }

  Region* const regions_;
  Segment* const segments_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
