// Softmax cross-entropy and its gradient, a row at a time, while that row is in the cache.
#pragma once

#include <cmath>

#include "activations.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Calls f(row) for all rows, a few to a task.
template <typename F>
inline void ForRows(Team& team, Size rows, Size classes, const F& f) {
  const Size step = CeilDiv(Size{32768}, classes);
  team.For(CeilDiv(rows, step), [&](Size task, int) {
    for (Size row = task * step; row < std::min(rows, (task + 1) * step); ++row) f(row);
  });
}

// log_totals = log Σ exp(logits); losses = log_totals − logits[label].
inline void CrossEntropy(Workspace& workspace, const Labelled& given, float* losses,
                         float* log_totals) {
  ForRows(workspace.team, given.rows, given.classes, [&](Size row) {
    const float* x = given.logits + row * given.classes;
    const Size whole = given.classes / kLanes * kLanes;
    Vec highest = Splat(x[0]), sums = {};
    for (Size j = 0; j < whole; j += kLanes)
      highest = Load(x + j) > highest ? Load(x + j) : highest;
    float top = x[0], total = 0;
    for (int i = 0; i < kLanes; ++i) top = std::max(top, highest[i]);
    for (Size j = whole; j < given.classes; ++j) top = std::max(top, x[j]);
    for (Size j = 0; j < whole; j += kLanes) sums += Exp(Load(x + j) - top);
    for (int i = 0; i < kLanes; ++i) total += sums[i];
    for (Size j = whole; j < given.classes; ++j) total += std::exp(x[j] - top);
    log_totals[row] = top + std::log(total);
    losses[row] = (top - x[given.labels[row]]) + std::log(total);
  });
}

// dlogits = dlosses (softmax − one-hot). It may be the same array as the logits.
inline void CrossEntropyGradient(Workspace& workspace, const Labelled& given,
                                 const float* log_totals, const float* dlosses, float* dlogits) {
  ForRows(workspace.team, given.rows, given.classes, [&](Size row) {
    const float* x = given.logits + row * given.classes;
    float* dx = dlogits + row * given.classes;
    const float shift = log_totals[row], scale = dlosses[row];
    ForVectors(0, given.classes, [&](Size j, auto count) {
      Store(dx + j, scale * Exp(Load(x + j, count) - shift), count);
    });
    dx[given.labels[row]] -= scale;
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
