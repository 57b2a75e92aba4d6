// What the cells share. A cell is a step and its gradient, each for the units [begin, end) of one
// row of the batch.
#pragma once

#include "cells/activations.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Every pointer is to the start of the row. The gates of a unit lie `units` apart. `before` is the
// state that the gates read: an LSTM's c, or a GRU's h. `recurrent` is the recurrent product.
struct StepRow {
  const float *inputs, *recurrent, *before, *noise, *scale;
  float *activations, *c, *m;
};

// `sent` is the gradient that came back through the last recurrent product.
struct GradientRow {
  const float *activations, *c, *before, *noise, *scale, *sent;
  float *dm, *dc;  // dc, and a GRU's dm, arrive for the new state, and leave for the old.
  float *dz, *dproduct, *dbias;
};

inline Vec Preactivation(const float* bias, const StepRow& row, Size at, Size count) {
  return Load(row.inputs + at, count) + Load(bias + at, count) + Load(row.recurrent + at, count);
}

inline Vec Scaled(Vec v, const float* scale, Size at, Size count) {
  return scale ? v * Load(scale + at, count) : v;
}

// Writes the gradient of some pre-activations, and adds it to that of the bias.
inline void Emit(const GradientRow& row, Size at, Size count, Vec dz) {
  Store(row.dz + at, dz, count);
  Add(row.dbias + at, dz, count);
}

}  // namespace compressproj::COMPRESSPROJ_ISA
