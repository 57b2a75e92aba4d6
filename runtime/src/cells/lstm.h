// The LSTM's gates i, f, g and o. With coupled gates there is no i, and 1 - f stands for it.
//
//   c' = f c + i g        m = o activation(c')
#pragma once

#include <array>

#include "cells/step.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Returns where the gates i, f, g and o begin in a row.
template <bool kCoupled>
inline std::array<Size, 4> GateStarts(const Loop& loop) {
  const Size units = loop.units(), last = (3 - kCoupled) * units;
  if (loop.update_first) return {units, last - units, 0, last};
  return {0, last - 2 * units, last - units, last};
}

template <bool kCoupled>
[[gnu::flatten]] void LstmStep(const Loop& loop, const StepRow row, Size begin, Size end) {
  const auto starts = GateStarts<kCoupled>(loop);
  const float *bias = loop.bias, cap = loop.cap;
  const Activation activation = loop.activation;
  ForVectors(begin, end, [&](Size u, auto n) {
    Vec gates[4];
    Unroll<4 - kCoupled>([&](auto k) {
      const Vec z = Preactivation(bias, row, starts[k + kCoupled] + u, n);
      gates[k + kCoupled] = k + kCoupled == 2 ? Tanh(z) : Sigmoid(z);
    });
    if (kCoupled) gates[0] = 1.0f - gates[1];
    const auto& [i, f, g, o] = gates;
    Vec c = f * Load(row.before + u, n) + i * Scaled(g, row.noise, u, n);
    if (cap > 0) c = Clip(c, cap);
    Store(row.c + u, c, n);
    Store(row.m + u, o * Activate(activation, c), n);
    Unroll<4 - kCoupled>(
        [&](auto k) { Store(row.activations + starts[k + kCoupled] + u, gates[k + kCoupled], n); });
  });
}

template <bool kCoupled>
[[gnu::flatten]] void LstmGradient(const Loop& loop, const GradientRow row, Size begin, Size end) {
  const auto starts = GateStarts<kCoupled>(loop);
  const float cap = loop.cap, clip = loop.clip;
  const Activation activation = loop.activation;
  ForVectors(begin, end, [&](Size u, auto n) {
    const auto gate = [&](Size k) { return Load(row.activations + starts[k] + u, n); };
    const auto emit = [&](Size k, Vec dz) {
      Emit(row, starts[k] + u, n, clip > 0 ? Clip(dz, clip) : dz);
    };
    const Vec f = gate(1), i = kCoupled ? 1.0f - f : gate(0), g = gate(2), o = gate(3);
    const Vec update = Scaled(g, row.noise, u, n);
    const Vec c0 = Load(row.before + u, n), dm = Load(row.dm + u, n), c = f * c0 + i * update;
    const Vec squashed = Activate(activation, cap > 0 ? Clip(c, cap) : c);
    Vec dc = Load(row.dc + u, n) + ActivationGradient(activation, squashed, dm * o);
    if (cap > 0) dc = ((c > cap) | (c < -cap)) ? Vec{} : dc;
    if (!kCoupled) emit(0, dc * update * i * (1.0f - i));
    emit(1, dc * (kCoupled ? c0 - update : c0) * f * (1.0f - f));
    emit(2, Scaled(dc * i, row.noise, u, n) * (1.0f - g * g));
    emit(3, dm * squashed * o * (1.0f - o));
    Store(row.dc + u, dc * f, n);
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
