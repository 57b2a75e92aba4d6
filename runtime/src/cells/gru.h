// The GRU's gates z and r, and its candidate g:  h' = z h + (1 - z) g.
#pragma once

#include "cells/step.h"

namespace compressproj::COMPRESSPROJ_ISA {

// g = activation(input + r (h U + bias)). `c` keeps what r multiplies.
[[gnu::flatten]] inline void GruStep(const Loop& loop, const StepRow row, Size begin, Size end) {
  const Size units = loop.units();
  const float* bias = loop.bias;
  ForVectors(begin, end, [&](Size u, auto n) {
    const Size at = 2 * units + u;
    const Vec z = Sigmoid(Preactivation(bias, row, u, n));
    const Vec r = Sigmoid(Preactivation(bias, row, units + u, n));
    const Vec term = Load(row.recurrent + at, n) + Load(bias + units + at, n);
    const Vec g =
        Activate(loop.activation, Load(row.inputs + at, n) + Load(bias + at, n) + r * term);
    Store(row.m + u, z * Load(row.before + u, n) + (1.0f - z) * g, n);
    Store(row.c + u, term, n);
    Store(row.activations + u, z, n);
    Store(row.activations + units + u, r, n);
    Store(row.activations + at, g, n);
  });
}

// Both kinds of GRU begin their gradient with this. It emits the gradients of z and g, and returns
// the second.
inline Vec BlendGradient(const Loop& loop, const GradientRow& row, Size units, Size u, Size n) {
  const Vec z = Load(row.activations + u, n), g = Load(row.activations + 2 * units + u, n);
  const Vec dh = Load(row.dm + u, n), dg = ActivationGradient(loop.activation, g, dh * (1.0f - z));
  Emit(row, u, n, dh * (Load(row.before + u, n) - g) * z * (1.0f - z));
  Emit(row, 2 * units + u, n, dg);
  Store(row.dm + u, dh * z, n);
  return dg;
}

[[gnu::flatten]] inline void GruGradient(const Loop& loop, const GradientRow row, Size begin,
                                         Size end) {
  const Size units = loop.units();
  ForVectors(begin, end, [&](Size u, auto n) {
    const Vec r = Load(row.activations + units + u, n), dg = BlendGradient(loop, row, units, u, n);
    const Vec dr = dg * Load(row.c + u, n) * r * (1.0f - r);
    Emit(row, units + u, n, dr);
    Add(row.dbias + 3 * units + u, dg * r, n);
    Store(row.dproduct + u, Load(row.dz + u, n), n);
    Store(row.dproduct + units + u, dr, n);
    Store(row.dproduct + 2 * units + u, dg * r, n);
  });
}

// g = activation(input + (r h) U), in two halves (see halves.h). `c` keeps r h.
[[gnu::flatten]] inline void GruGates(const Loop& loop, const StepRow row, Size begin, Size end) {
  const Size units = loop.units();
  ForVectors(begin, end, [&](Size u, auto n) {
    const Vec r = Sigmoid(Preactivation(loop.bias, row, units + u, n));
    Store(row.activations + u, Sigmoid(Preactivation(loop.bias, row, u, n)), n);
    Store(row.activations + units + u, r, n);
    Store(row.c + u, Scaled(r * Load(row.before + u, n), row.scale, u, n), n);
  });
}

[[gnu::flatten]] inline void GruCandidate(const Loop& loop, const StepRow row, Size begin,
                                          Size end) {
  const Size units = loop.units();
  ForVectors(begin, end, [&](Size u, auto n) {
    const Vec z = Load(row.activations + u, n);
    const Vec g = Activate(loop.activation, Preactivation(loop.bias, row, 2 * units + u, n));
    Store(row.activations + 2 * units + u, g, n);
    Store(row.m + u, z * Load(row.before + u, n) + (1.0f - z) * g, n);
  });
}

// Leaves in dproduct the gradient of the product with r h.
[[gnu::flatten]] inline void GruCandidateGradient(const Loop& loop, const GradientRow row,
                                                  Size begin, Size end) {
  const Size units = loop.units();
  ForVectors(begin, end, [&](Size u, auto n) {
    Store(row.dproduct + u, Vec{}, n);
    Store(row.dproduct + units + u, Vec{}, n);
    Store(row.dproduct + 2 * units + u, BlendGradient(loop, row, units, u, n), n);
  });
}

// Reads in `sent` the gradient of r h, and leaves in dproduct that of the product with h.
[[gnu::flatten]] inline void GruGatesGradient(const Loop& loop, const GradientRow row, Size begin,
                                              Size end) {
  const Size units = loop.units();
  ForVectors(begin, end, [&](Size u, auto n) {
    const Vec r = Load(row.activations + units + u, n);
    const Vec sent = Scaled(Load(row.sent + u, n), row.scale, u, n);
    const Vec dr = sent * Load(row.before + u, n) * r * (1.0f - r);
    Emit(row, units + u, n, dr);
    Add(row.dm + u, sent * r, n);
    Store(row.dproduct + u, Load(row.dz + u, n), n);
    Store(row.dproduct + units + u, dr, n);
    Store(row.dproduct + 2 * units + u, Vec{}, n);
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
