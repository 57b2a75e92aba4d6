// y = x W for a dense or block-diagonal W and a few rows of x. Each weight is used so few times
// that it is read where it lies, without packing.
#pragma once

#include "dense_product.h"

namespace compressproj::COMPRESSPROJ_ISA {

// sums[r] += x[r][k] times row k of the weights, for K rows that are read side by side.
template <int R, int K>
[[gnu::flatten, gnu::noinline]] void AddRows(const DenseWeights::Row* weights, In x, Size columns,
                                             Out sums) {
  Vec inputs[R][K];
  DenseWeights::Row rows[K];
  Unroll<K>([&](auto k) {
    rows[k] = weights[k];
    Unroll<R>([&](auto r) { inputs[r][k] = Splat(x[r][k]); });
  });
  ForVectors(0, columns, [&](Size j, auto count) {
    Vec totals[R];
    Unroll<R>([&](auto r) { totals[r] = Load(sums[r] + j); });
    Unroll<K>([&](auto k) {
      Prefetch(rows[k].values, j + 128);
      const Vec w = rows[k].Read(j, count);
      Unroll<R>([&](auto r) { totals[r] += inputs[r][k] * w; });
    });
    Unroll<R>([&](auto r) { Store(sums[r] + j, totals[r]); });
  });
}

// A block's inputs are cut into parts with sums of their own, which are added in a fixed order.
class DenseRows : public Product {
 public:
  static constexpr int kMostRows = 4;

  DenseRows(Workspace& workspace, const Matrix& matrix, Size rows)
      : team_(workspace.team),
        weights_(workspace, matrix),
        side_(OutputSide(matrix)),
        rows_(rows),
        parts_{weights_.inputs,
               std::min(CeilDiv(weights_.inputs, 32), CeilDiv(8 * team_.size(), weights_.blocks))},
        stride_(RoundUp(weights_.outputs, kLine) | kLine),
        sums_(workspace.Allocate<float>(weights_.blocks * parts_.count * rows * stride_)) {}

  void Run(In x, Out y) override {
    backwards_ = !backwards_;  // Begin with the weights that the last pass left in the cache.
    const auto task = [&](Size index, int) {
      WithConstant<kMostRows>(rows_, [&](auto rows) { Sum<rows>(index, x); });
    };
    team_.For(weights_.blocks * parts_.count, task, backwards_);
    const Runs runs = Runs::OfAtMost(side_.size, 1024);
    team_.For(side_.blocks * side_.groups * runs.count, [&](Size index, int) {
      const Size run = index % runs.count, group = index / runs.count % side_.groups;
      const Size block = index / runs.count / side_.groups;
      for (Size r = 0; r < rows_; ++r) {
        ForVectors(runs.begin(run), runs.begin(run + 1), [&](Size j, auto count) {
          Vec total{};
          for (Size part = 0; part < parts_.count; ++part) {
            total += Load(Sums(block * parts_.count + part)[r] + group * side_.size + j, count);
          }
          Store(y[r] + side_.feature(group, block, j), total, count);
        });
      }
    });
  }

 private:
  Out Sums(Size index) const { return {sums_ + index * rows_ * stride_, stride_}; }

  template <int R>
  void Sum(Size index, In x) const {
    constexpr int kTogether = std::min(4, kRegisters * 5 / 8 / R);
    const Size block = index / parts_.count, part = index % parts_.count;
    Zero(Sums(index).data, R * stride_);
    for (Size k = parts_.begin(part), end = parts_.begin(part + 1), count; k < end; k += count) {
      count = end - k >= kTogether ? kTogether : 1;
      DenseWeights::Row rows[kTogether];
      for (Size i = 0; i < count; ++i) rows[i] = weights_.row(block, k + i);
      const auto add = count == 1 ? AddRows<R, 1> : AddRows<R, kTogether>;
      add(rows, x.At(0, block * weights_.inputs + k), weights_.outputs, Sums(index));
    }
  }

  Team& team_;
  const DenseWeights weights_;
  const Side side_;
  const Size rows_;
  const Runs parts_;
  const Size stride_;
  float* const sums_;
  bool backwards_ = false;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
