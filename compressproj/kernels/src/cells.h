// What the cells share, and the Elman cell: gates and their gradients, for some units of one row.
#pragma once

#include "activations.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Every pointer is to the start of the row. The gates of a unit lie `units` apart. `before` is the
// state that the gates read: an LSTM's c, or a GRU's h.
struct StepRow {
  const float *inputs, *recurrent, *before, *noise, *scale;
  float *activations, *c, *m;
};

struct GradientRow {
  const float *activations, *h, *c, *before, *noise, *scale, *sent;
  float *dm, *dc;  // dc, and a GRU's dm, arrive for the new state, and leave for the old
  float *dz, *dproduct, *dbias;
};

inline Vec Preactivation(const float* bias, const StepRow& row, Size at, Size count) {
  return Load(row.inputs + at, count) + Load(bias + at, count) + Load(row.recurrent + at, count);
}

inline Vec Scaled(Vec v, const float* scale, Size at, Size count) {
  return scale ? v * Load(scale + at, count) : v;
}

inline void Add(float* p, Vec v, Size count) { Store(p, Load(p, count) + v, count); }

inline void Emit(const GradientRow& row, Size at, Size count, Vec dz) {
  Store(row.dz + at, dz, count);
  Add(row.dbias + at, dz, count);
}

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
    Emit(row, u, n, ActivationGradient(loop.activation, Load(row.h + u, n), Load(row.dm + u, n)));
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
