// The weight gradient of a sparse matrix: xᵀ dy at the weights kept, and nowhere else.
#pragma once

#include "sparse/entries.h"
#include "sparse/tiles.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kGradientRows = 128;  // The most rows that are summed in one pass.
constexpr int kWideEntries =
    3 * kRegisters / 8 / (kRegisters == 32 ? kPanelVectors : kPanelVectors / 2);

// Sums over the rows for E entries of a wide strip. x is [input][row], and dy is [row][kPanel].
template <int E>
[[gnu::flatten, gnu::noinline]] void SumWide(const std::int32_t* inputs, In x, const float* dy,
                                             Size rows, Out dw, bool accumulate) {
  Vec sums[E][kPanelVectors] = {};
  const float* from[E];
  Unroll<E>([&](auto e) {
    from[e] = x[inputs[e]];
    Prefetch(dw[e]);
  });
  constexpr int kSteps = 4;
  for (Size r = 0; r < rows; r += kSteps, dy += kSteps * kPanel) {
    Unroll<kSteps>([&](auto i) {
      Unroll<kPanelVectors>([&](auto j) {
        const Vec given = Load(dy + i * kPanel + j * kLanes);
        Unroll<E>([&](auto e) { sums[e][j] += from[e][i] * given; });
      });
    });
    Unroll<E>([&](auto e) {
      from[e] += kSteps;
      asm("" : "+r"(from[e]));  // An index register would cost each multiply-add an extra slot.
    });
  }
  Unroll<E>([&](auto e) {
    Unroll<kPanelVectors>([&](auto j) {
      float* p = dw[e] + j * kLanes;
      Store(p, accumulate ? sums[e][j] + Load(p) : sums[e][j]);
    });
  });
}

// Does the same for a narrow strip of W outputs. The lanes are rows, and dy is
// [output][kGradientRows].
template <int W, int E>
[[gnu::flatten]] inline void SumNarrow(const std::int32_t* inputs, In x, const float* dy, Size rows,
                                       Out dw, bool accumulate) {
  Vec sums[E * W] = {};
  const float* from[E];
  Unroll<E>([&](auto e) { from[e] = x[inputs[e]]; });
  for (Size r = 0; r < rows; r += kLanes) {
    Vec given[W];
    Unroll<W>([&](auto j) { given[j] = Load(dy + j * kGradientRows + r); });
    Unroll<E>([&](auto e) {
      const Vec input = Load(from[e] + r);
      Unroll<W>([&](auto j) { sums[e * W + j] += input * given[j]; });
    });
  }
  const Vec totals = SumEach<E * W>(sums);
  if (dw.stride == W) {
    Store(dw.data, accumulate ? totals + Load(dw.data, E * W) : totals, E * W);
    return;
  }
  for (int i = 0; i < E * W; ++i) {
    float& weight = dw[i / W][i % W];
    weight = accumulate ? weight + totals[i] : totals[i];
  }
}

// Sums over some rows for all the entries of a panel, whose strips have W outputs.
template <int W>
void SumPanel(const Pattern& pattern, Size index, In x, In dy, Size rows, float* dvalues,
              bool accumulate) {
  const Panel panel = pattern.panel(index);
  alignas(64) float given[kPanel * kGradientRows];
  const Size padded = RoundUp(rows, W == kPanel ? 4 : kLanes);
  if constexpr (W == kPanel) {
    for (Size r = 0; r < rows; ++r) {
      for (Size j = 0; j < kPanel; j += kLanes) {
        Store(given + r * kPanel + j, Load(dy[r] + panel.feature + j, panel.count - j));
      }
    }
    Zero(given + rows * kPanel, (padded - rows) * kPanel);
  } else {
    ToTile(dy.At(0, panel.feature), rows, panel.count, {given, kGradientRows});
    Zero(given + panel.count * kGradientRows, (kPanel - panel.count) * kGradientRows);
  }
  const Size next = pattern.panel(index + 1).feature;
  Size fetched = 0;  // The rows of the next panel are prefetched a few at a time.
  const auto fetch = [&] {
    for (const Size end = std::min(rows, fetched + 16); fetched < end;)
      Prefetch(dy[fetched++], next);
  };
  for (Size j = 0; j < panel.count; j += W) {
    const Strip strip = pattern.strip(panel, j);
    const Out dw{dvalues + strip.offset, strip.stride};
    if constexpr (W == kPanel) {
      const Spans spans = Spans::OfAtMost(strip.count, kWideEntries);
      for (Size span = 0, k = 0, count; span < spans.count; ++span, k += count) {
        fetch();
        WithConstant<kWideEntries>(count = spans.size(span), [&](auto e) {
          SumWide<e>(strip.rows + k, x, given, padded, dw.At(k, 0), accumulate);
        });
      }
    } else {
      constexpr int kEntries = std::min(kLanes / W, 8);
      const float* own = given + j * kGradientRows;
      Size k = 0;
      for (; k + kEntries <= strip.count; k += kEntries) {
        fetch();
        SumNarrow<W, kEntries>(strip.rows + k, x, own, padded, dw.At(k, 0), accumulate);
      }
      for (; k < strip.count; ++k)
        SumNarrow<W, 1>(strip.rows + k, x, own, padded, dw.At(k, 0), accumulate);
    }
  }
}

inline void SparseGradient(Workspace& workspace, const Matrix& matrix, Size rows, In x, In dy,
                           float* result) {
  const Pattern pattern(workspace, matrix);
  const Size inputs = pattern.inputs(), count = pattern.entries() * matrix.width;
  float* dvalues = matrix.kind == Kind::kMasked ? workspace.Allocate<float>(count) : result;
  if (matrix.units() % matrix.width) Zero(dvalues, count);  // No strip reaches past the edge.
  const Size most = std::clamp(kCacheFloats / inputs / kLine * kLine, 4 * kLine, kGradientRows);
  const Size chunk = RoundUp(Spans::OfAtMost(rows, most).largest(), kLine);
  const Out tile{workspace.Allocate<float>(inputs * chunk), chunk};
  for (Size first = 0; first < rows; first += chunk) {
    const Size size = std::min(chunk, rows - first);
    workspace.team.For(CeilDiv(inputs, kPackSpan), [&](Size span, int) {
      PackSparseInputs(pattern, x.At(first, 0), size, span, tile);
    });
    WithStripWidth(matrix.width, [&](auto width) {
      workspace.team.For(pattern.panels(), [&](Size index, int) {
        SumPanel<width>(pattern, index, tile, dy.At(first, 0), size, dvalues, first > 0);
      });
    });
  }
  if (matrix.kind == Kind::kMasked) SpreadEntries(workspace.team, pattern, dvalues, result);
}

}  // namespace compressproj::COMPRESSPROJ_ISA
