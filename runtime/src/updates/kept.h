// An update, and a gradient's norm, over the weights that a mask keeps. Both skip each vector in
// which nothing is kept, so with wide blocks they never touch most of the arrays.
#pragma once

#include <numeric>

#include "base/require.h"
#include "dense/weights.h"
#include "updates/rules.h"

namespace compressproj::COMPRESSPROJ_ISA {

// The places of a dense or a masked matrix, cut into tasks. A dense one is read as one long row.
class KeptPlaces {
 public:
  KeptPlaces(Workspace& workspace, const Matrix& matrix)
      : weights_(workspace, matrix),
        masked_(matrix.kind == Kind::kMasked),
        count_(matrix.value_count),
        spans_(masked_ ? Spans::OfAtMost(matrix.inputs, CeilDiv(kTask, matrix.outputs))
                       : Spans::OfAtMost(CeilDiv(count_, kLine), kTask / kLine)) {}

  Size tasks() const { return spans_.count; }

  // Calls f(place, count, bits) for each vector that keeps a weight. The bits mark those lanes.
  // Before that, ahead(place) has been called for the same vector.
  template <typename Ahead, typename F>
  void Walk(Size task, const Ahead& ahead, const F& f) const {
    const Size begin = spans_.begin(task), end = spans_.begin(task + 1), width = weights_.outputs;
    if (!masked_) {
      const Size last = std::min(count_, end * kLine);
      return ForVectors(begin * kLine, last, [&](Size place, auto n) { f(place, n, kAll); });
    }
    for (Size row = begin; row < end; ++row) {
      if (row + 1 < end)
        ForKept(row + 1, [&](Size j, std::uint32_t) { ahead(row * width + width + j); });
      ForKept(row, [&](Size j, std::uint32_t bits) {
        if (j + kLanes > width) return f(row * width + j, width - j, bits);
        f(row * width + j, std::integral_constant<Size, kLanes>{}, bits);
      });
    }
  }

 private:
  static constexpr Size kTask = 1 << 16;  // The places in a task, roughly.
  static constexpr std::uint32_t kAll = (1u << kLanes) - 1;

  template <typename F>
  void ForKept(Size row, const F& f) const {
    const std::uint8_t* mask = weights_.row(0, row).mask;
    for (Size first = 0; first < weights_.outputs; first += 64) {
      std::uint64_t bits = Load<std::uint64_t>(mask + first / 8);
      if (weights_.outputs - first < 64)
        bits &= (std::uint64_t{1} << (weights_.outputs - first)) - 1;
      while (bits) {
        const int j = __builtin_ctzll(bits) / kLanes * kLanes;
        f(first + j, bits >> j & kAll);
        bits &= ~(std::uint64_t{kAll} << j);
      }
    }
  }

  const DenseWeights weights_;
  const bool masked_;
  const Size count_;
  const Spans spans_;
};

template <Rule kRule, int kSlots>
[[gnu::flatten]] void UpdateTask(const KeptPlaces& places, Size task, const float* gradient,
                                 const Update update) {
  const auto ahead = [&](Size place) {
    Prefetch(gradient, place), Prefetch(update.weights, place);
    Unroll<kSlots>([&](auto i) { Prefetch(update.slots[i], place); });
  };
  places.Walk(task, ahead, [&](Size place, auto n, std::uint32_t bits) {
    const auto store = [&](float* array, Vec values) {
      Store(array + place, Select(bits, values, Load(array + place, n)), n);
    };
    Vec slots[kMostSlots] = {};
    Unroll<kSlots>([&](auto i) { slots[i] = Load(update.slots[i] + place, n); });
    const Vec w = Load(update.weights + place, n);
    const Vec g = Clipped(update.numbers, Load(gradient + place, n));
    const Vec square = update.squares ? Load(update.squares + place, n) : g * g;
    store(update.weights, Stepped<kRule, kSlots>(update.numbers, w, g, square, slots));
    Unroll<kSlots>([&](auto i) { store(update.slots[i], slots[i]); });
  });
}

// The values of `gradient` are the gradient, and its mask is that of the weights.
inline void UpdateKept(Workspace& workspace, const Matrix& gradient, const Update& update) {
  using Task = void (*)(const KeptPlaces&, Size, const float*, Update);
  constexpr Task kTasks[][kMostSlots + 1] = {
      // by rule, and by the number of slots
      {UpdateTask<Rule::kSgd, 0>, UpdateTask<Rule::kSgd, 1>},
      {nullptr, UpdateTask<Rule::kNesterov, 1>},
      {nullptr, nullptr, UpdateTask<Rule::kAdam, 2>, UpdateTask<Rule::kAdam, 3>},
      {nullptr, UpdateTask<Rule::kRmsprop, 1>, UpdateTask<Rule::kRmsprop, 2>},
      {nullptr, nullptr, UpdateTask<Rule::kCenteredRmsprop, 2>,
       UpdateTask<Rule::kCenteredRmsprop, 3>}};
  const Size slots = std::find(update.slots, update.slots + kMostSlots, nullptr) - update.slots;
  const Task run = kTasks[static_cast<int>(update.rule)][slots];
  Require(run != nullptr, "The optimizer's rule has another number of slots.");
  const KeptPlaces places(workspace, gradient);
  workspace.team.For(places.tasks(),
                     [&](Size task, int) { run(places, task, gradient.values, update); });
}

// Returns the sum of the squares of the values that `matrix` keeps.
inline float SquaredNorm(Workspace& workspace, const Matrix& matrix) {
  const KeptPlaces places(workspace, matrix);
  float* sums = workspace.Allocate<float>(places.tasks());
  workspace.team.For(places.tasks(), [&](Size task, int) {
    Vec sum{};
    const auto add = [&](Size place, auto n, std::uint32_t bits) {
      const Vec values = Keep(Load(matrix.values + place, n), bits);
      sum += values * values;
    };
    places.Walk(task, [&](Size place) { Prefetch(matrix.values, place); }, add);
    sums[task] = SumEach<1>(&sum)[0];
  });
  return static_cast<float>(std::accumulate(sums, sums + places.tasks(), 0.0));
}

}  // namespace compressproj::COMPRESSPROJ_ISA
