// y = x W for a dense or block-diagonal W and a few rows of x. Each weight is used so few times
// that it is read where it lies, without packing.
#pragma once

#include "base/product.h"
#include "dense/slices.h"
#include "dense/weights.h"

namespace compressproj::COMPRESSPROJ_ISA {

// sums[r] += x[r][k] times row k of the weights, for K rows that are read side by side.
template <int R, int K, bool kMasked>
[[gnu::flatten, gnu::noinline]] void AddRows(const DenseWeights::Row* weights, In x, Size columns,
                                             Out sums) {
  Vec inputs[R][K];
  DenseWeights::Row rows[K];
  Unroll<K>([&](auto k) {
    rows[k] = {weights[k].values, kMasked ? weights[k].mask : nullptr};
    Unroll<R>([&](auto r) { inputs[r][k] = Splat(x[r][k]); });
  });
  const auto add = [&](Size j, auto count) {
    Vec totals[R];
    Unroll<R>([&](auto r) { totals[r] = Load(sums[r] + j); });
    Unroll<K>([&](auto k) {
      const Vec w = rows[k].Read(j, count);
      Unroll<R>([&](auto r) { totals[r] += inputs[r][k] * w; });
    });
    Unroll<R>([&](auto r) { Store(sums[r] + j, totals[r]); });
  };
  Size j = 0;
  for (; j + kLine <= columns; j += kLine) {
    Unroll<K>([&](auto k) { Prefetch(rows[k].values, j + 128); });
    Unroll<kLine / kLanes>(
        [&](auto v) { add(j + v * kLanes, std::integral_constant<Size, kLanes>{}); });
  }
  ForVectors(j, columns, add);
}

// A task sums over one piece of one block. The pieces' sums are then added in a fixed order.
class DenseFewRows final : public Product {
 public:
  static constexpr int kMostRows = 4;  // More rows than this take several passes.

  DenseFewRows(Workspace& workspace, const Matrix& matrix)
      : weights_(workspace, matrix),
        side_(OutputSide(matrix)),
        stride_(RoundUp(weights_.outputs, kLine) | kLine) {}

  // Scratch holds the sums, as [block][piece][row][stride_].
  Size ScratchFloats(Size rows, int seats) const override {
    return weights_.blocks * Pieces(seats).count * std::min<Size>(rows, kMostRows) * stride_;
  }

  void Run(Team& team, Size all_rows, In x, Out y, Scratch& scratch) const override {
    const Spans pieces = Pieces(team.size());
    for (Size first = 0; first < all_rows; first += kMostRows) {
      const Size rows = std::min<Size>(kMostRows, all_rows - first);
      const auto task = [&](Size index, int) {
        const Out sums{scratch.floats + index * rows * stride_, stride_};
        WithConstant<kMostRows>(rows, [&](auto r) { Sum<r>(pieces, index, x.At(first, 0), sums); });
      };
      team.For(weights_.blocks * pieces.count, task, scratch.Turn());
      AddPieces(team, pieces.count, rows, {scratch.floats, stride_}, y.At(first, 0));
    }
  }

 private:
  Spans Pieces(int seats) const {
    return {weights_.inputs,
            std::min(CeilDiv(weights_.inputs, 32), CeilDiv(8 * seats, weights_.blocks))};
  }

  template <int R>
  void Sum(Spans pieces, Size index, In x, Out sums) const {
    constexpr int kTogether = std::min(4, kRegisters * 5 / 8 / R);
    const Size block = index / pieces.count, piece = index % pieces.count;
    Zero(sums.data, R * stride_);
    for (Size k = pieces.begin(piece), end = pieces.begin(piece + 1), count; k < end; k += count) {
      count = end - k >= kTogether ? kTogether : 1;
      DenseWeights::Row rows[kTogether];
      for (Size i = 0; i < count; ++i) rows[i] = weights_.row(block, k + i);
      const auto add = count == 1     ? AddRows<R, 1, true>
                       : rows[0].mask ? AddRows<R, kTogether, true>
                                      : AddRows<R, kTogether, false>;
      add(rows, x.At(0, block * weights_.inputs + k), weights_.outputs, sums);
    }
  }

  void AddPieces(Team& team, Size pieces, Size rows, In sums, Out y) const {
    const Spans spans = Spans::OfAtMost(side_.size, 1024);
    team.For(side_.blocks * side_.groups * spans.count, [&](Size index, int) {
      const Size span = index % spans.count, group = index / spans.count % side_.groups;
      const Size block = index / spans.count / side_.groups;
      for (Size r = 0; r < rows; ++r) {
        const In own{sums[block * pieces * rows + r] + group * side_.size, rows * sums.stride};
        ForVectors(spans.begin(span), spans.begin(span + 1), [&](Size j, auto count) {
          Vec total{};
          for (Size piece = 0; piece < pieces; ++piece) total += Load(own[piece] + j, count);
          Store(y[r] + side_.feature(group, block, j), total, count);
        });
      }
    });
  }

  const DenseWeights weights_;
  const Side side_;
  const Size stride_;  // It is an odd number of lines, so that rows do not share cache sets.
};

}  // namespace compressproj::COMPRESSPROJ_ISA
