// y = x W for a sparse W and one or two rows of x, which are multiplied one by one.
#pragma once

#include "pattern.h"

namespace compressproj::COMPRESSPROJ_ISA {

// A strip of W outputs. Writes to[W].
template <int W>
[[gnu::flatten]] inline void GatherRow(const Strip& strip, const float* values, const float* x,
                                       float* to) {
  constexpr int kWidth = std::min(W, kLanes), kParts = W / kWidth, kChains = kParts > 2 ? 2 : 4;
  using Part = std::conditional_t<W == 1, float, typename VectorOf<std::max(kWidth, 2)>::Type>;
  Part sums[kChains][kParts] = {};
  const float* w = values + strip.offset;
  const std::int32_t* rows = strip.rows;
  const Size count = strip.count, stride = strip.stride;
  Size k = 0;
  if constexpr (W == 1) {  // Single loads: the gather instructions are slower on most processors.
    using Four = VectorOf<4>::Type;
    Four fours[2] = {};
    for (; stride == 1 && k + 8 <= count; k += 8, w += 8) {
      Unroll<2>([&](auto i) {
        const auto a = Load<std::uint64_t>(rows + k + 4 * i);
        const auto b = Load<std::uint64_t>(rows + k + 4 * i + 2);
        const Four inputs{x[a & 0xffffffff], x[a >> 32], x[b & 0xffffffff], x[b >> 32]};
        fours[i] += inputs * Load<Four>(w + 4 * i);
      });
    }
    fours[0] += fours[1];
    Unroll<4>([&](auto i) { sums[i][0] = fours[0][int{i}]; });
  }
  const auto add = [&](Size entry, auto chain) {
    const float input = x[rows[entry]];
    Unroll<kParts>([&](auto p) { sums[chain][p] += input * Load<Part>(w + p * kWidth); });
    w += stride;
  };
  for (; k + kChains <= count; k += kChains) Unroll<kChains>([&](auto c) { add(k + c, c); });
  for (; k < count; ++k) add(k, std::integral_constant<int, 0>{});
  Unroll<kParts>([&](auto p) {
    Unroll<kChains - 1>([&](auto c) { sums[0][p] += sums[c + 1][p]; });
    const Part total = sums[0][p];
    std::memcpy(to + p * kWidth, &total, sizeof total);
  });
}

class SparseRows : public Product {
 public:
  static constexpr Size kMostRows = 2;

  SparseRows(Workspace& workspace, const Matrix& matrix, Size rows)
      : team_(workspace.team),
        unchecked_(matrix.kind == Kind::kSparse && matrix.height == 1),
        pattern_(workspace, matrix, unchecked_),
        values_(pattern_.Values(workspace)),
        rows_(rows) {
    if (matrix.inputs % matrix.height == 0) return;
    padded_ = {workspace.Allocate<float>(rows * pattern_.inputs()), pattern_.inputs()};
    Zero(padded_.data, rows * padded_.stride);
  }

  void Run(In x, Out y) override {
    const Size inputs = pattern_.matrix.inputs;
    if (padded_.data) {
      for (Size r = 0; r < rows_; ++r) Copy(x[r], inputs, padded_[r]);
      x = padded_;
    }
    backwards_ = !backwards_;  // Begin with the weights that the last pass left in the cache.
    const Runs runs{pattern_.panels(), std::min<Size>(pattern_.panels(), 8 * team_.size())};
    std::atomic<bool> inside{true};
    WithStripWidth(pattern_.matrix.width, [&](auto width) {
      const auto task = [&](Size run, int) {
        for (Size i = 0; i < inputs; i += kLine) Prefetch(x.data, i);  // Other cores wrote it.
        for (Size index = runs.begin(run), end = runs.begin(run + 1); index < end; ++index) {
          if (!Multiply<width>(pattern_.panel(index), x, y)) inside = false;
        }
      };
      team_.For(runs.count, task, backwards_);
    });
    Pattern::RequireInside(inside);
    unchecked_ = false;
  }

 private:
  // The indices are as large as the weights, so they are checked here, on their way to the cache.
  template <int W>
  bool Multiply(const Panel& panel, In x, Out y) const {
    alignas(64) float sums[kMostRows][kPanel] = {};
    for (Size j = 0; j < panel.count; j += W) {
      const Strip strip = pattern_.strip(panel, j);
      if (unchecked_ && !pattern_.Inside(strip.rows, strip.count)) return false;
      for (Size r = 0; r < rows_; ++r) GatherRow<W>(strip, values_, x[r], sums[r] + j);
    }
    for (Size r = 0; r < rows_; ++r) {
      for (Size j = 0; j < kPanel; j += kLanes) {
        Store(y[r] + panel.feature + j, Load(sums[r] + j), panel.count - j);
      }
    }
    return true;
  }

  Team& team_;
  bool unchecked_;
  const Pattern pattern_;
  const float* const values_;
  const Size rows_;
  Out padded_{};  // x, with zeros where the last row of blocks reaches past it
  bool backwards_ = false;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
