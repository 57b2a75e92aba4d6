// Cuts any matrix into fetches of one shape.
//
// Each fetch starts at the first input that some lane of the panel still needs, and every lane
// takes as many of its next weights as the fetch can bring it. So the windows slide, and follow the
// pattern: they crowd where many weights are kept, and skip inputs that nobody reads. A weight that
// does not fit waits for the next fetch, which leaves no remainder for a slower kernel. A pattern
// of n of m fills every lane.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "fetches/columns.h"
#include "fetches/fetch.h"

namespace compressproj {

class FetchPlan {
 public:
  // With kOwnPlaces, the plan puts outputs of similar counts into one panel if that pays.
  FetchPlan(const Columns& columns, FetchShape shape);

  // The time of the plan, where that of one fetch is 1.
  double cost() const;

  // Calls start(fetch, first input) for each fetch of a panel, each time followed by
  // put(fetch, lane, depth, place, weight) for the weights of that fetch.
  template <typename Start, typename Put>
  void Walk(const FetchedPanel& panel, const Start& start, const Put& put) const;

  Size OutputOf(const FetchedPanel& panel, int lane) const {
    return order.empty() ? panel.first_output + lane : order[panel.first_output + lane];
  }

  FetchShape shape;
  std::vector<FetchedPanel> panels;  // They are sorted by length, which helps to predict branches.
  std::vector<std::int32_t> order;   // It is empty if the outputs keep their own.
  Size fetches = 0;

 private:
  void CutIntoPanels();
  Size CountFetches(const FetchedPanel& panel) const;

  const Columns* columns_;
};

template <typename Start, typename Put>
void FetchPlan::Walk(const FetchedPanel& panel, const Start& start, const Put& put) const {
  constexpr Size kNone = std::numeric_limits<Size>::max();
  Size next[kMostPanelLanes], end[kMostPanelLanes];
  for (int lane = 0; lane < panel.outputs; ++lane) {
    next[lane] = columns_->starts[OutputOf(panel, lane)];
    end[lane] = columns_->starts[OutputOf(panel, lane) + 1];
  }
  const auto needs = [&](int lane) {
    return next[lane] < end[lane] ? Size{columns_->input_of[next[lane]]} : kNone;
  };
  const auto first_needed = [&] {
    Size first = kNone;
    for (int lane = 0; lane < panel.outputs; ++lane) first = std::min(first, needs(lane));
    return first;
  };

  Size first = first_needed();
  for (Size fetch = panel.first_fetch; first != kNone; ++fetch) {
    first = shape.StartFor(first);
    start(fetch, first);
    for (int depth = 0; depth < shape.depth; ++depth) {
      const Size shared = shape.reach == Reach::kSharedPlaces ? first_needed() : first + depth;
      for (int lane = 0; lane < panel.outputs; ++lane) {
        const Size input = needs(lane);
        if (input >= first + shape.window) continue;
        if (shape.reach != Reach::kOwnPlaces && input != shared) continue;
        put(fetch, lane, depth, input - first, columns_->weights[next[lane]++]);
      }
    }
    const Size needed = first_needed();
    first = shape.reach == Reach::kAll && needed != kNone ? first + shape.depth : needed;
  }
}

}  // namespace compressproj
