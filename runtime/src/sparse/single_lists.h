// A matrix of *single* weights has blocks of 1 × 1. This file regroups them, so that the inputs
// that they multiply stay in the first-level cache.
//
// The *sources* of a product are the features that it reads, and its *targets* those that it
// writes, so a transposed product swaps them. A *window* is some neighbouring sources. A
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

#include "base/plans.h"
#include "sparse/pattern.h"
#include "sparse/single_weights.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kWindowFloats = 6 * 1024;  // A window takes at most so much of a tile.
constexpr Size kSources = 255;            // The most sources in a window.
constexpr Size kTargets = 256;            // The most targets in a span.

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

  // `tall` is the stride of the tiles that the lists will serve.
  static std::shared_ptr<const SingleLists> Of(Workspace& workspace, const Matrix& matrix,
                                               bool transposed, Size tall) {
    const auto make = [&](Workspace& lasting, Workspace& passing) {
      return std::make_shared<const SingleLists>(lasting, passing, matrix, transposed, tall);
    };
    return std::static_pointer_cast<const SingleLists>(
        FindPlan(workspace, matrix, {kLanes, transposed, tall, workspace.team.size()}, make));
  }

  SingleLists(Workspace& lasting, Workspace& passing, const Matrix& matrix, bool transposed,
              Size tall)
      : tall(tall),
        sources(transposed ? matrix.outputs : matrix.inputs),
        targets(transposed ? matrix.inputs : matrix.outputs),
        span(SpanLength(targets, lasting.team.size())),
        spans(CeilDiv(targets, span)),
        window(Spans::OfAtMost(sources, std::min(kSources, kWindowFloats / tall)).largest()),
        windows(CeilDiv(sources, window)),
        regions_(lasting.Allocate<Region>(spans * windows)),
        segments_(lasting.Allocate<Segment>(spans * windows * span)) {
    transposed ? List<true>(lasting, passing, matrix) : List<false>(lasting, passing, matrix);
    OrderSpans(transposed ? targets : matrix.units());
  }

  const Region& region(Size which_span, Size which_window) const {
    return regions_[which_span * windows + which_window];
  }

  const Size tall, sources, targets, span, spans, window, windows;
  Size entries;
  std::uint16_t* source;    // Where each entry's source lies in its window of a tile, in floats.
  std::int32_t* place;      // Where each entry's weight lies among the matrix's values.
  std::vector<Size> order;  // The span of each task.

 private:
  static Size SpanLength(Size targets, Size threads) {
    return RoundUp(CeilDiv(targets, RoundUp(CeilDiv(targets, kTargets), threads)), kLanes);
  }

  // A thread's share is then all the gates of some units, which it goes on to work with.
  void OrderSpans(Size units) {
    order.resize(spans);
    std::iota(order.begin(), order.end(), 0);
    const auto unit = [&](Size i) { return (i * span + span / 2) % units; };
    std::stable_sort(order.begin(), order.end(), [&](Size a, Size b) { return unit(a) < unit(b); });
  }

  // A task takes some of the matrix's columns: one span, or if transposed one window.
  template <bool kTransposed>
  void List(Workspace& lasting, Workspace& workspace, const Matrix& matrix) {
    const Size width = kTransposed ? window : span, tasks = kTransposed ? windows : spans;
    const auto column = [&](Size task) { return std::min(task * width, matrix.outputs); };
    Size* firsts = workspace.Allocate<Size>(tasks + 1);
    workspace.team.For(tasks, [&](Size task, int) {
      firsts[task + 1] = CountSingles(matrix, column(task), column(task + 1));
    });
    firsts[0] = 0;
    const Size most = *std::max_element(firsts, firsts + tasks + 1) + kSinglesAhead;
    std::partial_sum(firsts, firsts + tasks + 1, firsts);
    entries = firsts[tasks];
    source = lasting.Allocate<std::uint16_t>(entries);
    place = lasting.Allocate<std::int32_t>(entries);

    const Size slot_count = RoundUp(spans * windows * span / tasks, kLine);
    Single* singles = workspace.Allocate<Single>(workspace.team.size() * most);
    std::int32_t* slots = workspace.Allocate<std::int32_t>(workspace.team.size() * slot_count);
    const Source* of_row = kTransposed ? nullptr : SourcesOfRows(workspace);
    std::atomic<bool> inside{true}, distinct{true};
    workspace.team.For(tasks, [&](Size task, int seat) {
      const Columns own{singles + seat * most, firsts[task], firsts[task + 1] - firsts[task],
                        column(task)};
      if (!ListSingles(matrix, column(task), column(task + 1), singles + seat * most)) {
        inside = false;
      } else if (!Sort<kTransposed>(matrix, task, own, of_row, slots + seat * slot_count)) {
        distinct = false;
      }
    });
    Pattern::RequireInside(inside);
    Require(distinct, "A sparse matrix lists a weight more than once.");
  }

  // The weights of one task.
  struct Columns {
    const Single* singles;
    Size first, count, first_column;
  };

  // For a row of the matrix, this spares a division.
  struct Source {
    std::int32_t first_slot, offset;
  };

  const Source* SourcesOfRows(Workspace& workspace) const {
    Source* all = workspace.Allocate<Source>(sources);
    for (Size w = 0, row = 0; w < windows; ++w) {
      for (Size i = 0; i < window && row < sources; ++i) {
        all[row++] = {std::int32_t(w * span), std::int32_t(i * tall)};
      }
    }
    return all;
  }

  // Sorts a task's weights by counting. There is one *slot* for each target of each of its regions.
  // Returns false if a segment is too long.
  template <bool kTransposed>
  [[gnu::noinline]] bool Sort(const Matrix& matrix, Size task, const Columns own,
                              const Source* of_row, std::int32_t* slots) {
    const Size regions = kTransposed ? spans : windows;
    const auto slot = [&](Single single) -> std::int32_t& {
      return slots[kTransposed ? single.row : of_row[single.row].first_slot + single.column];
    };
    std::fill_n(slots, regions * span, 0);
    for (Size k = 0; k < own.count; ++k) ++slot(own.singles[k]);
    if (*std::max_element(slots, slots + regions * span) > window) return false;
    for (Size i = 0, first = own.first; i < regions; ++i) {
      first = Order(kTransposed ? i * windows + task : task * windows + i, first, slots + i * span);
    }
    const bool masked = matrix.kind == Kind::kMasked;
    for (Size k = 0; k < own.count; ++k) {
      const Single single = own.singles[k];
      const std::int32_t next = slot(single)++;
      source[next] = kTransposed ? single.column * tall : of_row[single.row].offset;
      place[next] =
          masked ? single.row * matrix.outputs + own.first_column + single.column : own.first + k;
    }
    return true;
  }

  // Fills one region, and turns its targets' counts into their first entries.
  Size Order(Size index, Size first, std::int32_t* slots) {
    std::int32_t starts[kSources + 2] = {};
    for (Size target = 0; target < span; ++target) ++starts[slots[target] + 1];
    const Size empty = starts[1];
    std::partial_sum(starts, starts + window + 2, starts);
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

// Calls f(entry, its place) for all the entries, on all threads. It prefetches from `values`.
template <typename F>
inline void ForEachSingle(Team& team, const SingleLists& lists, const float* values, const F& f) {
  constexpr Size kAhead = 64;
  const Spans spans = Spans::OfAtMost(lists.entries, 16384);
  team.For(spans.count, [&, place = lists.place](Size span, int) {
    for (Size k = spans.begin(span), end = spans.begin(span + 1); k < end; ++k) {
      Prefetch(values, place[std::min(k + kAhead, end - 1)]);
      f(k, place[k]);
    }
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
