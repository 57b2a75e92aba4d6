// y = x W for one row at a time, where W's strips are wide (see sparse/pattern.h).
//
// A frame of a small model takes about a microsecond, so the work between two strips counts. The
// weights are therefore copied into the order in which they are read, and each strip is padded to
// whole *rounds* of kRound entries. The padding has weights of 0, and reads a 0 that follows x.
#pragma once

#include "base/product.h"
#include "sparse/pattern.h"

namespace compressproj::COMPRESSPROJ_ISA {

class WideStrips final : public Product {
 public:
  WideStrips(Workspace& workspace, const Matrix& matrix)
      : WideStrips(workspace, Pattern(workspace, matrix)) {}

  Size ScratchFloats(Size, int) const override { return inputs_ + 1; }

  void Run(Team& team, Size rows, In x, Out y, Scratch& scratch) const override {
    const Spans spans{count_, std::min<Size>(count_, 4 * team.size())};
    float* const padded = scratch.floats;
    for (Size row = 0; row < rows; ++row) {
      Copy(x[row], inputs_, padded);
      padded[inputs_] = 0;
      const auto task = [&](Size span, int) {
        Multiply(strips_ + spans.begin(span), strips_ + spans.begin(span + 1), padded, y[row]);
      };
      team.For(spans.count, task, scratch.Turn());
    }
  }

 private:
  static constexpr int kRound = 4, kVectors = kPanel / kLanes;

  // Its entries end where those of the next one begin.
  struct PackedStrip {
    Size first_entry;
    std::int32_t feature, outputs;
  };

  WideStrips(Workspace& workspace, const Pattern& pattern)
      : inputs_(pattern.matrix.inputs),
        count_(pattern.panels()),
        strips_(workspace.Allocate<PackedStrip>(count_ + 1)) {
    Size entries = 0;
    for (Size i = 0; i < count_; ++i) {
      const Panel& panel = pattern.panel(i);
      strips_[i] = {entries, std::int32_t(panel.feature), std::int32_t(panel.count)};
      entries += RoundUp(pattern.strip(panel, 0).count, kRound);
    }
    strips_[count_] = {entries, 0, 0};
    rows_ = workspace.Allocate<std::int32_t>(entries);
    weights_ = workspace.Allocate<float>(entries * kPanel);
    std::fill_n(rows_, entries, inputs_);
    Zero(weights_, entries * kPanel);
    for (Size i = 0; i < count_; ++i) {
      const Strip strip = pattern.strip(pattern.panel(i), 0);
      for (Size k = 0, entry = strips_[i].first_entry; k < strip.count; ++k, ++entry) {
        if (strip.rows[k] >= inputs_) continue;  // It is the padding of a partial block.
        rows_[entry] = strip.rows[k];
        Copy(pattern.matrix.values + strip.offset + k * strip.stride, kPanel,
             weights_ + entry * kPanel);
      }
    }
  }

  [[gnu::flatten, gnu::noinline]] void Multiply(const PackedStrip* strip, const PackedStrip* end,
                                                const float* x, float* y) const {
    // The entries take turns among as many sums as stay in registers.
    constexpr int kTurns = kRegisters < 16 ? 1 : kVectors > 2 ? 2 : kRound;
    const std::int32_t *const all_rows = rows_, *rows = all_rows + strip->first_entry;
    const float* w = weights_ + strip->first_entry * kPanel;
    for (; strip != end; ++strip) {
      Vec sums[kTurns][kVectors] = {};
      for (const auto* last = all_rows + strip[1].first_entry; rows != last; rows += kRound) {
        Unroll<kRound>([&](auto k) {
          const float input = x[rows[k]];
          Unroll<kVectors>([&](auto v) { sums[k % kTurns][v] += input * Load(w + v * kLanes); });
          w += kPanel;
        });
      }
      Unroll<kVectors>([&](auto v) {
        Unroll<kTurns - 1>([&](auto turn) { sums[0][v] += sums[turn + 1][v]; });
        Store(y + strip->feature + v * kLanes, sums[0][v], strip->outputs - v * kLanes);
      });
    }
  }

  const Size inputs_, count_;
  PackedStrip* const strips_;
  std::int32_t* rows_;
  float* weights_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
