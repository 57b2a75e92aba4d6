// The Elman cell: h' = activation(z).
#pragma once

#include "cells/step.h"

namespace compressproj::COMPRESSPROJ_ISA {

[[gnu::flatten]] inline void ElmanStep(const Loop& loop, const StepRow row, Size begin, Size end) {
  ForVectors(begin, end, [&](Size u, auto n) {
    const Vec h = Activate(loop.activation, Preactivation(loop.bias, row, u, n));
    Store(row.m + u, h, n);
    Store(row.activations + u, h, n);
  });
}

[[gnu::flatten]] inline void ElmanGradient(const Loop& loop, const GradientRow row, Size begin,
                                           Size end) {
  ForVectors(begin, end, [&](Size u, auto n) {
    const Vec h = Load(row.activations + u, n);
    Emit(row, u, n, ActivationGradient(loop.activation, h, Load(row.dm + u, n)));
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
