// Kernels that read the features of a row through a table.
#pragma once

#include "inference/kernels.h"
#include "inference/permuted.h"

namespace compressproj::COMPRESSPROJ_ISA {

inline Vec Merged(const Move& move, Vec taken, Vec kept) {
#if defined(__AVX512F__)
  return _mm512_mask_mov_ps(_mm512_maskz_mov_ps(move.kept, kept), move.taken, taken);
#else
  return Select(move.taken, taken, Keep(kept, move.kept));
#endif
}

inline void MoveFeatures(const Move* move, Size count, const float* const* rows, float* y,
                         Size outputs) {
  Vec lanes{};
  for (const Move* const end = move + count; move != end; ++move) {
    const float* const from = rows[move->source] + move->from;
    float* const to = y + move->to;
    if (move->copied) {
      for (Size i = 0, last = move->copied; i < last; i += kLanes) Store(to + i, Load(from + i));
    } else {
      lanes = Merged(*move, PermuteFloats(from, move->places), lanes);
      Store(to, lanes, outputs - move->to);
    }
  }
}

[[gnu::flatten]] inline void ApplyStencil(const Stencil& given, const float* x, float* y) {
  const Stencil s = given;  // A store could alias the original.
  for (Size position = 0; position < s.positions; ++position, y += s.channels) {
    const std::int32_t* const starts = s.starts + position * s.taps;
    ForVectors(0, s.channels, [&](Size c, auto n) {
      Vec sum = s.bias ? Load(s.bias + c, n) : Vec{};
      const float* weights = s.kernel + c;
      for (Size tap = 0; tap < s.taps; ++tap, weights += s.channels) {
        if (starts[tap] >= 0) sum += Load(x + starts[tap] + c, n) * Load(weights, n);
      }
      Store(y + c, sum, n);
    });
  }
}

}  // namespace compressproj::COMPRESSPROJ_ISA
