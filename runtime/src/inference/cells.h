// The cells of a frozen model. Unlike those of cells/, they take any activation, update their state
// in place, and keep nothing for a gradient.
#pragma once

#include "inference/functions.h"

namespace compressproj::COMPRESSPROJ_ISA {

// The usual activations are compiled into the cell's loop.
inline Vec Gate(const Function& function, Vec x) {
  return function.kind == Unary::kSigmoid ? Sigmoid(x) : Apply(function, x);
}

inline Vec Squash(const Function& function, Vec x) {
  return function.kind == Unary::kTanh ? Tanh(x) : Apply(function, x);
}

inline Vec SumOfTerms(const Cell& cell, const CellRow& row, Size at, Size count) {
  return Load(row.inputs + at, count) + Load(cell.bias + at, count) +
         Load(row.recurrent + at, count);
}

// The state is h.
[[gnu::flatten]] inline void InferElman(const Cell& cell, const CellRow& row, Size begin,
                                        Size end) {
  ForVectors(begin, end, [&](Size u, auto n) {
    Store(row.state + u, Squash(cell.update, SumOfTerms(cell, row, u, n)), n);
  });
}

// The state is c, and the output is m. Two short loops keep more divisions in flight than one.
template <bool kCoupled>
[[gnu::flatten]] void InferLstm(const Cell& given, const CellRow& pointers, Size begin, Size end) {
  const Cell cell = given;  // A store could alias the originals, which would then be read again.
  const CellRow row = pointers;
  const Size f_at = kCoupled ? 0 : cell.units, g_at = f_at + cell.units, o_at = g_at + cell.units;
  ForVectors(begin, end, [&](Size u, auto n) {
    const Vec f = Gate(cell.gate, SumOfTerms(cell, row, f_at + u, n));
    const Vec i = kCoupled ? 1.0f - f : Gate(cell.gate, SumOfTerms(cell, row, u, n));
    const Vec g = Squash(cell.update, SumOfTerms(cell, row, g_at + u, n));
    const Vec c = f * Load(row.state + u, n) + i * g;
    Store(row.state + u, cell.cap > 0 ? Clip(c, cell.cap) : c, n);
  });
  ForVectors(begin, end, [&](Size u, auto n) {
    const Vec o = Gate(cell.gate, SumOfTerms(cell, row, o_at + u, n));
    Store(row.output + u, o * Squash(cell.squash, Load(row.state + u, n)), n);
  });
}

// The state is h. The reset gate multiplies the candidate's recurrent product.
[[gnu::flatten]] inline void InferGru(const Cell& given, const CellRow& pointers, Size begin,
                                      Size end) {
  const Cell cell = given;
  const CellRow row = pointers;
  ForVectors(begin, end, [&](Size u, auto n) {
    const Size at = 2 * cell.units + u;
    const Vec z = Gate(cell.gate, SumOfTerms(cell, row, u, n));
    const Vec r = Gate(cell.gate, SumOfTerms(cell, row, cell.units + u, n));
    const Vec term = Load(row.recurrent + at, n) + Load(cell.bias + cell.units + at, n);
    const Vec g =
        Squash(cell.update, Load(row.inputs + at, n) + Load(cell.bias + at, n) + r * term);
    Store(row.state + u, z * Load(row.state + u, n) + (1.0f - z) * g, n);
  });
}

// The first half of the GRU that resets first. The output is r h.
[[gnu::flatten]] inline void InferGruReset(const Cell& cell, const CellRow& row, Size begin,
                                           Size end) {
  ForVectors(begin, end, [&](Size u, auto n) {
    const Vec r = Gate(cell.gate, SumOfTerms(cell, row, cell.units + u, n));
    Store(row.output + u, r * Load(row.state + u, n), n);
  });
}

// Its second half, which reads in `output` the candidate's product with r h.
[[gnu::flatten]] inline void InferGruAfterReset(const Cell& cell, const CellRow& row, Size begin,
                                                Size end) {
  ForVectors(begin, end, [&](Size u, auto n) {
    const Size at = 2 * cell.units + u;
    const Vec z = Gate(cell.gate, SumOfTerms(cell, row, u, n));
    const Vec sum = Load(row.inputs + at, n) + Load(cell.bias + at, n) + Load(row.output + u, n);
    Store(row.state + u, z * Load(row.state + u, n) + (1.0f - z) * Squash(cell.update, sum), n);
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
