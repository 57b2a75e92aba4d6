#include "fetches/plan.h"

#include <numeric>

namespace compressproj {
namespace {

// What it costs to finish a panel, and to store one output on its own, in fetches.
constexpr double kPanelCost = 1, kScatterCost = 0.3;

}  // namespace

FetchPlan::FetchPlan(const Columns& columns, FetchShape shape) : shape(shape), columns_(&columns) {
  CutIntoPanels();
  if (shape.reach != Reach::kOwnPlaces) return;
  FetchPlan sorted = *this;
  sorted.order.resize(columns.outputs);
  std::iota(sorted.order.begin(), sorted.order.end(), 0);
  std::stable_sort(sorted.order.begin(), sorted.order.end(),
                   [&](Size a, Size b) { return columns.count(a) < columns.count(b); });
  sorted.CutIntoPanels();
  if (sorted.cost() < cost()) *this = std::move(sorted);
}

double FetchPlan::cost() const {
  return fetches + kPanelCost * panels.size() + kScatterCost * order.size();
}

void FetchPlan::CutIntoPanels() {
  const Size outputs = columns_->outputs;
  const Size run = shape.reach == Reach::kOwnPlaces ? outputs : columns_->run;
  panels.clear();
  for (Size first = 0; first < outputs; first += panels.back().outputs) {
    const Size count = std::min<Size>(shape.lanes, run - first % run);
    panels.push_back({0, 0, std::int32_t(first), std::int32_t(count)});
    panels.back().fetches = CountFetches(panels.back());
  }
  std::stable_sort(panels.begin(), panels.end(),
                   [](const auto& a, const auto& b) { return a.fetches < b.fetches; });
  fetches = 0;
  for (FetchedPanel& panel : panels) {
    panel.first_fetch = fetches;
    fetches += panel.fetches;
  }
}

Size FetchPlan::CountFetches(const FetchedPanel& panel) const {
  if (shape.reach != Reach::kAll) {
    Size count = 0;
    Walk(panel, [&](Size, Size) { ++count; }, [](auto...) {});
    return count;
  }
  // A walk would take long where two weights lie far apart.
  Size first = columns_->inputs, end = 0;
  for (Size output = panel.first_output; output < panel.first_output + panel.outputs; ++output) {
    if (columns_->count(output) == 0) continue;
    first = std::min<Size>(first, columns_->input_of[columns_->starts[output]]);
    end = std::max<Size>(end, columns_->input_of[columns_->starts[output + 1] - 1] + 1);
  }
  return end ? CeilDiv(end - shape.StartFor(first), shape.depth) : 0;
}

}  // namespace compressproj
