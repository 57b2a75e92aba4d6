// Softmax cross-entropy and its gradient, a row at a time, while that row is in the cache.
#pragma once

#include <cmath>

#include "cells/activations.h"
#include "engine/engine.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Calls f(row) for all rows, a few to a task.
template <typename F>
inline void ForRows(Team& team, Size rows, Size classes, const F& f) {
  const Size step = CeilDiv(Size{32768}, classes);
  team.For(CeilDiv(rows, step), [&](Size task, int) {
    for (Size row = task * step; row < std::min(rows, (task + 1) * step); ++row) f(row);
  });
}

// Σ exp(x − top). A float that held the whole sum would round many small terms away.
inline double SumOfExponentials(const float* x, Size count, float top) {
  constexpr Size kSpan = 128 * kLanes;
  const Size whole = count / kLanes * kLanes;
  double total = 0;
  for (Size begin = 0; begin < whole; begin += kSpan) {
    Vec sums = {};
    for (Size j = begin; j < std::min(whole, begin + kSpan); j += kLanes)
      sums += Exp(Load(x + j) - top);
    total += SumEach<1>(&sums)[0];
  }
  for (Size j = whole; j < count; ++j) total += std::exp(x[j] - top);
  return total;
}

// losses = top − logits[label] + log total. `scales` is [rows][2]: the top logit, and the total
// Σ exp(logits − top). They stay apart because top + log total rounds to top in a masked row.
inline void CrossEntropy(Workspace& workspace, const Labelled& given, float* losses,
                         float* scales) {
  ForRows(workspace.team, given.rows, given.classes, [&](Size row) {
    const float* x = given.logits + row * given.classes;
    const Size whole = given.classes / kLanes * kLanes;
    Vec highest = Splat(x[0]);
    for (Size j = 0; j < whole; j += kLanes)
      highest = Load(x + j) > highest ? Load(x + j) : highest;
    float top = x[0];
    for (int i = 0; i < kLanes; ++i) top = std::max(top, highest[i]);
    for (Size j = whole; j < given.classes; ++j) top = std::max(top, x[j]);
    const float total = SumOfExponentials(x, given.classes, top);
    scales[2 * row] = top;
    scales[2 * row + 1] = total;
    losses[row] = (top - x[given.labels[row]]) + std::log(total);
  });
}

// dlogits = dlosses (softmax − one-hot). It may be the same array as the logits.
inline void CrossEntropyGradient(Workspace& workspace, const Labelled& given, const float* scales,
                                 const float* dlosses, float* dlogits) {
  ForRows(workspace.team, given.rows, given.classes, [&](Size row) {
    const float* x = given.logits + row * given.classes;
    float* dx = dlogits + row * given.classes;
    const float top = scales[2 * row], share = dlosses[row] / scales[2 * row + 1];
    ForVectors(0, given.classes, [&](Size j, auto count) {
      Store(dx + j, share * Exp(Load(x + j, count) - top), count);
    });
    dx[given.labels[row]] -= dlosses[row];
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
