// The product with a shared matrix, and its weight gradient.
#pragma once

#include "base/matrix.h"
#include "base/product.h"
#include "base/workspace.h"
#include "chains/small_kernel.h"

namespace compressproj::COMPRESSPROJ_ISA {

// The sizes of a shared matrix, or of its transpose.
struct SharedSizes {
  SharedSizes(const Layout& layout, bool transposed)
      : runs(layout.blocks),
        stride(layout.width),
        taken((transposed ? layout.outputs : layout.inputs) / layout.copies()),
        given((transposed ? layout.inputs : layout.outputs) / layout.copies()) {}

  // With a stride of 1, the lanes are the small matrix's outputs, which may be too few. So some
  // runs are taken together, as one run of a block-diagonal matrix. `cost(together)` is the time of
  // such a run; this returns the number that makes a row cheapest.
  template <typename Cost>
  Size Together(const Cost& cost) const {
    Size best = 1;
    for (Size count = 2; stride == 1 && count <= kLanes; ++count) {
      if (runs % count == 0 && cost(count) * best < cost(best) * count) best = count;
    }
    return best;
  }

  // The multiply-adds of one such run. A partial vector is slow to load and to store.
  Size Vectors(Size together) const {
    const Size columns = together * given;
    return together * taken * (columns / kLanes + (columns % kLanes ? 4 : 0));
  }

  Size runs, stride, taken, given;
};

class SharedProduct final : public Product {
 public:
  SharedProduct(Workspace& workspace, const Matrix& matrix, bool transposed)
      : sizes_(matrix, transposed) {
    const auto [runs, stride, taken, given] = sizes_;
    const Size together = sizes_.Together([&](Size count) { return sizes_.Vectors(count); });
    sizes_.runs /= together, sizes_.taken *= together, sizes_.given *= together;
    const Out weights{workspace.Allocate<float>(sizes_.taken * sizes_.given), sizes_.given};
    Zero(weights.data, sizes_.taken * sizes_.given);
    for (Size copy = 0; copy < together; ++copy) {
      for (Size i = 0; i < taken; ++i) {
        for (Size j = 0; j < given; ++j) {
          weights[copy * taken + i][copy * given + j] =
              matrix.values[transposed ? j * taken + i : i * given + j];
        }
      }
    }
    weights_ = weights.data;
  }

  Size ScratchFloats(Size, int) const override { return 0; }

  void Run(Team& team, Size rows, In x, Out y, Scratch&) const override {
    const Spans spans{rows, std::min<Size>(rows, 4 * team.size())};
    team.For(spans.count, [&](Size span, int) {
      for (Size r = spans.begin(span); r < spans.begin(span + 1); ++r) Multiply(x[r], y[r]);
    });
  }

 private:
  void Multiply(const float* x, float* y) const {
    const auto [runs, stride, taken, given] = sizes_;
    if (stride == 1) {
      return MultiplySmall({x, taken, 1}, runs, {weights_, given}, taken, {y, given}, given, false);
    }
    for (Size run = 0; run < runs; ++run, x += taken * stride, y += given * stride) {
      MultiplySmall({weights_, 1, given}, given, {x, stride}, taken, {y, stride}, stride, false);
    }
  }

  SharedSizes sizes_;
  const float* weights_;  // [taken][given]
};

// sums[i][j] += Σ x[run][i][s] dy[run][j][s] for one row, with a whole vector for each sum.
[[gnu::flatten]] inline void AddStrided(const SharedSizes& sizes, const float* x, const float* dy,
                                        float* sums) {
  const Size stride = sizes.stride, taken = sizes.taken, given = sizes.given;
  const auto add = [&](Size i, Size j, auto count) {
    Vec own[count] = {};
    for (Size run = 0; run < sizes.runs; ++run) {
      const float* inputs = x + (run * taken + i) * stride;
      const In outputs{dy + (run * given + j) * stride, stride};
      ForVectors(0, stride, [&](Size s, auto n) {
        Unroll<count>([&](auto k) { own[k] += Load(inputs + s, n) * Load(outputs[k] + s, n); });
      });
    }
    float* to = sums + (i * given + j) * kLanes;
    Unroll<count>([&](auto k) { Store(to + k * kLanes, Load(to + k * kLanes) + own[k]); });
  };
  for (Size i = 0; i < taken; ++i) {
    Size j = 0;
    for (; j + 4 <= given; j += 4) add(i, j, std::integral_constant<int, 4>{});
    for (; j < given; ++j) add(i, j, std::integral_constant<int, 1>{});
  }
}

// Each span of the rows has sums of its own. They are added in a fixed order, in double precision.
inline void SharedGradient(Workspace& workspace, const Matrix& matrix, Size rows, In x, In dy,
                           float* dvalues) {
  const SharedSizes sizes(matrix, false);
  // Fewer than eight sums would leave the multiply-adds waiting for each other.
  const Size together = sizes.Together([&](Size n) { return std::max<Size>(sizes.Vectors(n), 8); });
  const Size taken = together * sizes.taken, given = together * sizes.given;
  const Size lanes = sizes.stride > 1 ? kLanes : 1, floats = RoundUp(taken * given * lanes, kLine);
  const Spans spans{rows, std::min<Size>(rows, 4 * workspace.team.size())};
  const Out sums{workspace.Allocate<float>(spans.count * floats), floats};
  workspace.team.For(spans.count, [&](Size span, int) {
    Zero(sums[span], floats);
    for (Size r = spans.begin(span); r < spans.begin(span + 1); ++r) {
      if (sizes.stride > 1) {
        AddStrided(sizes, x[r], dy[r], sums[span]);
      } else {
        MultiplySmall({x[r], 1, taken}, taken, {dy[r], given}, sizes.runs / together,
                      {sums[span], given}, given, true);
      }
    }
  });
  for (Size k = 0; k < matrix.value_count; ++k) {
    double total = 0;
    for (Size copy = 0; copy < together; ++copy) {
      const Size i = copy * sizes.taken + k / sizes.given, j = copy * sizes.given + k % sizes.given;
      for (Size span = 0; span < spans.count; ++span) {
        for (Size lane = 0; lane < lanes; ++lane)
          total += sums[span][(i * given + j) * lanes + lane];
      }
    }
    dvalues[k] = static_cast<float>(total);
  }
}

}  // namespace compressproj::COMPRESSPROJ_ISA
