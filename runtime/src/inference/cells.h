// The cells of a frozen model. Unlike those of cells/, they take any activation, update their state
// in place, and keep nothing for a gradient.
#pragma once

#include "inference/gates.h"

namespace compressproj::COMPRESSPROJ_ISA {

inline Vec SumOfTerms(const Cell& cell, const CellRow& row, Size at, Size count) {
  return Load(row.inputs + at, count) + Load(cell.bias + at, count) +
         Load(row.recurrent + at, count);
}

// Each step below copies its arguments. A store could alias the originals, which would then be read
// again for every vector.

// The state is h.
[[gnu::flatten]] inline void InferElman(const Cell& given, const CellRow& pointers, Size begin,
                                        Size end) {
  const Cell cell = given;
  const CellRow row = pointers;
  const Unary unused = cell.update.kind == Unary::kTanh ? Unary::kSigmoid : Unary::kQuickSigmoid;
  WithGates({unused, 0, 0}, cell.update, cell.update, [&](auto gates) {
    ForVectors(begin, end, [&](Size u, auto n) {
      Store(row.state + u, gates.Squash(cell.update, SumOfTerms(cell, row, u, n)).value(), n);
    });
  });
}

// The state is c, and the output is m. Two short loops keep more divisions in flight than one.
template <bool kCoupled>
[[gnu::flatten]] void InferLstm(const Cell& given, const CellRow& pointers, Size begin, Size end) {
  const Cell cell = given;
  const CellRow row = pointers;
  const Size f_at = kCoupled ? 0 : cell.units, g_at = f_at + cell.units, o_at = g_at + cell.units;
  WithGates(cell.gate, cell.update, cell.squash, [&](auto gates) {
    ForVectors(begin, end, [&](Size u, auto n) {
      const Vec f = gates.Gate(cell.gate, SumOfTerms(cell, row, f_at + u, n)).value();
      const Fraction i = kCoupled ? Fraction{1.0f - f, Splat(1)}
                                  : gates.Gate(cell.gate, SumOfTerms(cell, row, u, n));
      const Fraction g = gates.Squash(cell.update, SumOfTerms(cell, row, g_at + u, n));
      const Vec c = f * Load(row.state + u, n) + i.Times(g);
      Store(row.state + u, cell.cap > 0 ? Clip(c, cell.cap) : c, n);
    });
    ForVectors(begin, end, [&](Size u, auto n) {
      const Fraction o = gates.Gate(cell.gate, SumOfTerms(cell, row, o_at + u, n));
      Store(row.output + u, o.Times(gates.Squash(cell.squash, Load(row.state + u, n))), n);
    });
  });
}

// The state is h. The reset gate multiplies the candidate's recurrent product. The candidate's sum
// waits in that product's place, which breaks one long chain of work into two.
[[gnu::flatten]] inline void InferGru(const Cell& given, const CellRow& pointers, Size begin,
                                      Size end) {
  const Cell cell = given;
  const CellRow row = pointers;
  const Size at = 2 * cell.units;
  WithGates(cell.gate, cell.update, cell.update, [&](auto gates) {
    ForVectors(begin, end, [&](Size u, auto n) {
      const Vec r = gates.Gate(cell.gate, SumOfTerms(cell, row, cell.units + u, n)).value();
      const Vec term = Load(row.recurrent + at + u, n) + Load(cell.bias + cell.units + at + u, n);
      Store(row.recurrent + at + u,
            Load(row.inputs + at + u, n) + Load(cell.bias + at + u, n) + r * term, n);
    });
    ForVectors(begin, end, [&](Size u, auto n) {
      const Vec z = gates.Gate(cell.gate, SumOfTerms(cell, row, u, n)).value();
      const Vec g = gates.Squash(cell.update, Load(row.recurrent + at + u, n)).value();
      Store(row.state + u, z * Load(row.state + u, n) + (1.0f - z) * g, n);
    });
  });
}

// The first half of the GRU that resets first. The output is r h.
[[gnu::flatten]] inline void InferGruReset(const Cell& given, const CellRow& pointers, Size begin,
                                           Size end) {
  const Cell cell = given;
  const CellRow row = pointers;
  WithGates(cell.gate, cell.update, cell.update, [&](auto gates) {
    ForVectors(begin, end, [&](Size u, auto n) {
      const Vec r = gates.Gate(cell.gate, SumOfTerms(cell, row, cell.units + u, n)).value();
      Store(row.output + u, r * Load(row.state + u, n), n);
    });
  });
}

// Its second half, which reads in `output` the candidate's product with r h.
[[gnu::flatten]] inline void InferGruAfterReset(const Cell& given, const CellRow& pointers,
                                                Size begin, Size end) {
  const Cell cell = given;
  const CellRow row = pointers;
  WithGates(cell.gate, cell.update, cell.update, [&](auto gates) {
    ForVectors(begin, end, [&](Size u, auto n) {
      const Size at = 2 * cell.units + u;
      const Vec z = gates.Gate(cell.gate, SumOfTerms(cell, row, u, n)).value();
      const Vec sum = Load(row.inputs + at, n) + Load(cell.bias + at, n) + Load(row.output + u, n);
      const Vec g = gates.Squash(cell.update, sum).value();
      Store(row.state + u, z * Load(row.state + u, n) + (1.0f - z) * g, n);
    });
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
