// The gates of each cell and their gradients, for some units of one row.
#pragma once

#include "activations.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Every pointer is to the start of the row. The gates of a unit lie `units` apart.
struct StepRow {
  const float *inputs, *recurrent, *c0;
  float *activations, *c, *m;
};

struct GradientRow {
  const float *activations, *h, *c0, *dm;
  float *dc, *dz, *dbias;  // dc arrives for the new c, and leaves for the old
};

// Calls f(unit, count) for each vector; `count` is a constant for all but a last, partial one.
template <typename F>
inline void ForVectors(Size begin, Size end, const F& f) {
  Size u = begin;
  for (; u + kLanes <= end; u += kLanes) f(u, std::integral_constant<Size, kLanes>{});
  if (u < end) f(u, end - u);
}

inline Vec Preactivation(const float* bias, const StepRow& row, Size at, Size count) {
  return Load(row.inputs + at, count) + Load(bias + at, count) + Load(row.recurrent + at, count);
}

inline void Emit(const GradientRow& row, Size at, Size count, Vec dz) {
  Store(row.dz + at, dz, count);
  Store(row.dbias + at, Load(row.dbias + at, count) + dz, count);
}

[[gnu::flatten]] inline void ElmanStep(const Loop& loop, const StepRow row, Size begin, Size end) {
  ForVectors(begin, end, [&](Size u, auto n) {
    Store(row.m + u, Activate(loop.activation, Preactivation(loop.bias, row, u, n)), n);
  });
}

[[gnu::flatten]] inline void ElmanGradient(const Loop& loop, const GradientRow row, Size begin,
                                           Size end) {
  ForVectors(begin, end, [&](Size u, auto n) {
    Emit(row, u, n, ActivationGradient(loop.activation, Load(row.h + u, n), Load(row.dm + u, n)));
  });
}

[[gnu::flatten]] inline void LstmStep(const Loop& loop, const StepRow row, Size begin, Size end) {
  const Size units = loop.recurrent.units();
  const float *bias = loop.bias, cap = loop.cap;
  const Activation activation = loop.activation;
  ForVectors(begin, end, [&](Size u, auto n) {
    Vec gates[4];
    Unroll<4>([&](auto k) {
      const Vec z = Preactivation(bias, row, k * units + u, n);
      gates[k] = k == 2 ? Tanh(z) : Sigmoid(z);
    });
    const auto& [i, f, g, o] = gates;
    Vec c = f * Load(row.c0 + u, n) + i * g;
    if (cap > 0) c = Clip(c, cap);
    Store(row.c + u, c, n);
    Store(row.m + u, o * Activate(activation, c), n);
    Unroll<4>([&](auto k) { Store(row.activations + k * units + u, gates[k], n); });
  });
}

[[gnu::flatten]] inline void LstmGradient(const Loop& loop, const GradientRow row, Size begin,
                                          Size end) {
  const Size units = loop.recurrent.units();
  const float cap = loop.cap;
  const Activation activation = loop.activation;
  ForVectors(begin, end, [&](Size u, auto n) {
    const auto gate = [&](Size k) { return Load(row.activations + k * units + u, n); };
    const Vec i = gate(0), f = gate(1), g = gate(2), o = gate(3);
    const Vec c0 = Load(row.c0 + u, n), dm = Load(row.dm + u, n), c = f * c0 + i * g;
    const Vec squashed = Activate(activation, cap > 0 ? Clip(c, cap) : c);
    Vec dc = Load(row.dc + u, n) + ActivationGradient(activation, squashed, dm * o);
    if (cap > 0) dc = ((c > cap) | (c < -cap)) ? Vec{} : dc;
    Emit(row, u, n, dc * g * i * (1.0f - i));
    Emit(row, units + u, n, dc * c0 * f * (1.0f - f));
    Emit(row, 2 * units + u, n, dc * i * (1.0f - g * g));
    Emit(row, 3 * units + u, n, dm * squashed * o * (1.0f - o));
    Store(row.dc + u, dc * f, n);
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
