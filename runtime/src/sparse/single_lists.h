// A matrix of *single* weights has blocks of 1 × 1. This file regroups them, so that the inputs
// that they multiply stay in the first-level cache.
//
// The *sources* of a product are the features that it reads, and its *targets* those that it
// writes, so a transposed product swaps them. A *window* is kSources neighbouring sources. A
// *region* holds the entries that join one window to one span of targets, and within it a
// *segment* holds those of one target.
//
//                 span 0      span 1
//                 a b c d     e f g h       Region 0 has three segments, shortest first:
//               +-----------+-----------+
//               | x . . x   | . x . .   |       target    c   d     a
//     window 0  | x . x .   | . . . x   |       count     1   2     3
//               | x . . x   | x . . .   |       source    1   0 2   0 1 2
//               +-----------+-----------+
//     window 1  | region 1  | region 3  |
//               +-----------+-----------+
#pragma once

#include <atomic>
#include <numeric>

#include "sparse/pattern.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kSources = 96;   // The sources in a window: 24 kB of a tile of 64 rows.
constexpr Size kTargets = 256;  // The most targets in a span.

class SingleLists {
 public:
  struct Segment {
    std::uint8_t target, count;
  };

  // A region's segments are sorted by length, which lets the processor predict where each ends.
  struct Region {
    const Segment *begin, *end;
    Size first;  // The number of its first entry.
  };

  SingleLists(Workspace& workspace, const Pattern& pattern, bool transposed)
      : sources(transposed ? pattern.matrix.outputs : pattern.matrix.inputs),
        targets(transposed ? pattern.matrix.inputs : pattern.matrix.outputs),
        span(SpanLength(targets, workspace.team.size())),
        spans(CeilDiv(targets, span)),
        windows(CeilDiv(sources, kSources)),
        source(workspace.Allocate<std::uint8_t>(pattern.entries())),
        place(workspace.Allocate<std::int32_t>(pattern.entries())),
        regions_(workspace.Allocate<Region>(spans * windows)),
        segments_(workspace.Allocate<Segment>(spans * windows * span)) {
    std::int32_t* slots = workspace.Allocate<std::int32_t>(spans * windows * span);
    std::atomic<bool> distinct{true};
    workspace.team.For(transposed ? windows : spans, [&](Size task, int) {
      if (!(transposed ? List<true>(pattern, task, slots) : List<false>(pattern, task, slots)))
        distinct = false;
    });
    Require(distinct, "A sparse matrix lists a weight more than once.");
  }

  const Region& region(Size which_span, Size window) const {
    return regions_[which_span * windows + window];
  }

  const Size sources, targets, span, spans, windows;
  std::uint8_t* const source;  // Each entry's source, counted within its window.
  std::int32_t* const place;   // Each entry's number in the pattern.

 private:
  static Size SpanLength(Size targets, Size threads) {
    return RoundUp(CeilDiv(targets, RoundUp(CeilDiv(targets, kTargets), threads)), kLanes);
  }

  // Sorts, by counting, the entries of some of the pattern's columns: one span, or if transposed
  // one window. There is one *slot* for each target of each region. Returns false if a segment is
  // too long.
  template <bool kTransposed>
  bool List(const Pattern& pattern, Size task, std::int32_t* all_slots) {
    const Size width = kTransposed ? kSources : span, regions = kTransposed ? spans : windows;
    const Size begin = task * width, end = std::min(begin + width, pattern.matrix.outputs);
    std::int32_t* slots = all_slots + task * regions * span;
    const auto each = [&](const auto& f) {
      for (Size column = begin; column < end; ++column) {
        const Strip strip = pattern.column(column);
        for (Size k = 0; k < strip.count; ++k) {
          const std::uint32_t row = strip.rows[k], window = row / std::uint32_t{kSources};
          f(slots[kTransposed ? row : window * span + column - begin],
            kTransposed ? column - begin : row - window * kSources, strip.offset + k);
        }
      }
    };
    std::fill_n(slots, regions * span, 0);
    each([](std::int32_t& count, Size, Size) { ++count; });
    if (*std::max_element(slots, slots + regions * span) > kSources) return false;
    for (Size i = 0, first = pattern.column(begin).offset; i < regions; ++i) {
      const Size index = kTransposed ? i * windows + task : task * windows + i;
      first = Order(index, first, slots + i * span);
    }
    each([&](std::int32_t& next, Size from, Size entry) {
      source[next] = from;
      place[next++] = entry;
    });
    return true;
  }

  // Fills one region, and turns its targets' counts into their first entries.
  Size Order(Size index, Size first, std::int32_t* slots) {
    Size starts[kSources + 2] = {};
    for (Size target = 0; target < span; ++target) ++starts[slots[target] + 1];
    const Size empty = starts[1];
    std::partial_sum(starts, starts + kSources + 2, starts);
    Segment* segments = segments_ + index * span;
    for (Size target = 0; target < span; ++target) {
      segments[starts[slots[target]]++] = {std::uint8_t(target), std::uint8_t(slots[target])};
    }
    regions_[index] = {segments + empty, segments + span, first};
    for (Size i = empty; i < span; first += segments[i++].count) slots[segments[i].target] = first;
    return first;
  }

  Region* const regions_;
  Segment* const segments_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
