// y = x W for a dense W that stays in the first-level cache, as those inside a frame do. The rows
// are read where they lie, since packing them would take as long as the product.
#pragma once

#include "base/product.h"
#include "base/vec.h"
#include "base/workspace.h"

namespace compressproj::COMPRESSPROJ_ISA {

class SmallDense final : public Product {
 public:
  static bool Suits(const Matrix& matrix) {
    return matrix.blocks == 1 && matrix.inputs * RoundUp(matrix.outputs, kLine) <= kMostFloats;
  }

  SmallDense(Workspace& workspace, const Matrix& matrix)
      : inputs_(matrix.inputs),
        outputs_(matrix.outputs),
        stride_(RoundUp(outputs_, kLanes)),
        weights_(workspace.Allocate<float>(inputs_ * stride_)) {
    Zero(weights_, inputs_ * stride_);
    for (Size k = 0; k < inputs_; ++k) {
      Copy(matrix.values + k * outputs_, outputs_, weights_ + k * stride_);
    }
  }

  Size ScratchFloats(Size, int) const override { return 0; }

  void Run(Team& team, Size rows, In x, Out y, Scratch&) const override {
    if (rows <= kTaskRows) return Multiply(rows, x, y);
    team.For(CeilDiv(rows, kTaskRows), [&](Size task, int) {
      const Size first = task * kTaskRows;
      Multiply(std::min(kTaskRows, rows - first), x.At(first, 0), y.At(first, 0));
    });
  }

 private:
  static constexpr Size kMostFloats = 4096, kTaskRows = 96;
  static constexpr int kMostVectors = 3;

  void Multiply(Size rows, In x, Out y) const {
    for (Size column = 0; column < outputs_; column += kMostVectors * kLanes) {
      WithConstant<kMostVectors>(std::min<Size>(kMostVectors, (stride_ - column) / kLanes),
                                 [&](auto v) {
                                   constexpr int kRows = std::min(8, (kRegisters - 4) / v);
                                   Size row = 0;
                                   for (; row + kRows <= rows; row += kRows)
                                     Some<kRows, v>(x.At(row, 0), y.At(row, 0), column);
                                   for (; row < rows; ++row)
                                     Some<1, v>(x.At(row, 0), y.At(row, 0), column);
                                 });
    }
  }

  // R rows and V vectors. In a single row the inputs take turns among a few sums, so that no
  // multiply-add waits for the one before it.
  template <int R, int V>
  [[gnu::flatten, gnu::noinline]] void Some(In x, Out y, Size column) const {
    constexpr int kTurns = R == 1 ? 4 : 1;
    const Size inputs = inputs_, stride = stride_, columns = outputs_ - column;
    const float* w = weights_ + column;
    Vec sums[kTurns][R][V] = {};
    const auto add = [&](Size k, auto turn) {
      Unroll<V>([&](auto v) {
        const Vec weights = Load(w + v * kLanes);
        Unroll<R>([&](auto r) { sums[turn][r][v] += x[r][k] * weights; });
      });
      w += stride;
    };
    Size k = 0;
    for (; k + kTurns <= inputs; k += kTurns) Unroll<kTurns>([&](auto t) { add(k + t, t); });
    for (; k < inputs; ++k) add(k, std::integral_constant<int, 0>{});
    Unroll<R * V>([&](auto i) {
      const auto sum = [&](int turn) { return sums[turn % kTurns][i / V][i % V]; };
      const Vec total = kTurns == 1 ? sum(0) : (sum(0) + sum(1)) + (sum(2) + sum(3));
      Store(y[i / V] + column + i % V * kLanes, total, columns - i % V * kLanes);
    });
  }

  const Size inputs_, outputs_, stride_;
  float* const weights_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
