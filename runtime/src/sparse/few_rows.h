// y = x W for a sparse W and a few rows of x, which are multiplied one by one, without tiles.
#pragma once

#include "base/product.h"
#include "sparse/entries.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Multiplies one row by a strip of W outputs, into to[W].
template <int W>
[[gnu::flatten]] inline void GatherRow(const Strip& strip, const float* values, const float* x,
                                       float* to) {
  constexpr int kWidth = std::min(W, kLanes), kParts = W / kWidth, kTurns = kParts > 2 ? 2 : 4;
  using Part = std::conditional_t<W == 1, float, typename VectorOf<std::max(kWidth, 2)>::Type>;
  Part sums[kTurns][kParts] = {};
  const float* w = values + strip.offset;
  const std::int32_t* rows = strip.rows;
  const Size count = strip.count, stride = strip.stride;
  Size k = 0;
  if constexpr (W == 1) {  // On most processors, single loads beat the gather instructions.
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
  const auto add = [&](Size entry, auto turn) {
    const float input = x[rows[entry]];
    Unroll<kParts>([&](auto p) { sums[turn][p] += input * Load<Part>(w + p * kWidth); });
    w += stride;
  };
  for (; k + kTurns <= count; k += kTurns) Unroll<kTurns>([&](auto c) { add(k + c, c); });
  for (; k < count; ++k) add(k, std::integral_constant<int, 0>{});
  Unroll<kParts>([&](auto p) {
    Unroll<kTurns - 1>([&](auto c) { sums[0][p] += sums[c + 1][p]; });
    const Part total = sums[0][p];
    std::memcpy(to + p * kWidth, &total, sizeof total);
  });
}

class SparseFewRows final : public Product {
 public:
  static constexpr Size kMostRows = 2;  // More rows than this take several passes.

  SparseFewRows(Workspace& workspace, const Matrix& matrix, const Usage& usage)
      : unchecked_(usage.calls == 1 && matrix.kind == Kind::kSparse && matrix.height == 1),
        padded_(matrix.inputs % matrix.height != 0),
        pattern_(workspace, matrix, unchecked_),
        values_(EntryWeights(workspace, pattern_)) {}

  // If the last row of blocks reaches past the inputs, scratch holds x with zeros there.
  Size ScratchFloats(Size rows, int) const override {
    return padded_ ? std::min(rows, kMostRows) * pattern_.inputs() : 0;
  }

  void Run(Team& team, Size all_rows, In x, Out y, Scratch& scratch) const override {
    for (Size first = 0; first < all_rows; first += kMostRows) {
      const Size rows = std::min(kMostRows, all_rows - first);
      const In own = padded_ ? Pad(x.At(first, 0), rows, scratch.floats) : x.At(first, 0);
      MultiplyAll(team, rows, own, y.At(first, 0), scratch.Turn());
    }
  }

 private:
  In Pad(In x, Size rows, float* memory) const {
    const Size inputs = pattern_.matrix.inputs;
    const Out padded{memory, pattern_.inputs()};
    for (Size r = 0; r < rows; ++r) {
      Copy(x[r], inputs, padded[r]);
      Zero(padded[r] + inputs, padded.stride - inputs);
    }
    return padded;
  }

  void MultiplyAll(Team& team, Size rows, In x, Out y, bool backwards) const {
    const Size inputs = pattern_.matrix.inputs;
    const Spans spans{pattern_.panels(), std::min<Size>(pattern_.panels(), 8 * team.size())};
    std::atomic<bool> inside{true};
    WithStripWidth(pattern_.matrix.width, [&](auto width) {
      const auto task = [&](Size span, int) {
        for (Size i = 0; i < inputs; i += kLine) Prefetch(x.data, i);  // Other cores wrote x.
        for (Size index = spans.begin(span), end = spans.begin(span + 1); index < end; ++index) {
          if (!Multiply<width>(pattern_.panel(index), rows, x, y)) inside = false;
        }
      };
      team.For(spans.count, task, backwards);
    });
    Pattern::RequireInside(inside);
  }

  // Returns false if an entry lies outside the matrix.
  template <int W>
  bool Multiply(const Panel& panel, Size rows, In x, Out y) const {
    alignas(64) float sums[kMostRows][kPanel] = {};
    for (Size j = 0; j < panel.count; j += W) {
      const Strip strip = pattern_.strip(panel, j);
      if (unchecked_ && !pattern_.Inside(strip.rows, strip.count)) return false;
      for (Size r = 0; r < rows; ++r) GatherRow<W>(strip, values_, x[r], sums[r] + j);
    }
    for (Size r = 0; r < rows; ++r) {
      for (Size j = 0; j < kPanel; j += kLanes) {
        Store(y[r] + panel.feature + j, Load(sums[r] + j), panel.count - j);
      }
    }
    return true;
  }

  // The indices can be as large as the weights. A product that runs only once therefore checks them
  // in that run, on their way to the cache, and not in a pass of their own.
  const bool unchecked_;
  const bool padded_;
  const Pattern pattern_;
  const float* const values_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
