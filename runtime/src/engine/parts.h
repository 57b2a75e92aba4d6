// How the threads share a loop over time. A *part* is some rows of the batch that go through all
// the steps together.
//
// A large matrix is shared out: the whole batch is one part, each thread keeps some columns in its
// cache, and all meet several times in a step. A matrix that fits in every core's cache is not.
// Each thread then takes a part of its own from the first step to the last, and they never meet.
#pragma once

#include "cells/loop.h"
#include "engine/choice.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Whether each of `seats` threads should take a part of its own.
inline bool SuitsOwnParts(const Loop& loop, Size seats) {
  constexpr Size kFewestRows = 8, kMostWeights = kCacheFloats * 3 / 2;
  if (seats == 1 || loop.gate_scales || loop.batch < seats * kFewestRows) return false;
  const Size rows = CeilDiv(loop.batch, seats);
  Size weights = 0;
  for (const Matrix* matrix : {&loop.recurrent, loop.projection}) {
    if (!matrix) continue;
    const bool pruned = matrix->kind == Kind::kSparse || matrix->kind == Kind::kMasked;
    if (!pruned || !UseSparse(*matrix, Pass::kForward, rows, loop.steps * seats)) {
      weights += pruned ? matrix->inputs * matrix->outputs : matrix->value_count;
      continue;
    }
    // The sparse kernels fill vectors with rows, and single weights need tall tiles to be fast.
    const Size block = matrix->height * matrix->width;
    if (seats * CeilDiv(rows, kLanes) > CeilDiv(loop.batch, kLanes)) return false;
    if (block == 1 && rows <= kLanes / 2) return false;
    weights += KeptBlocks(*matrix) * block;
  }
  return weights <= kMostWeights;
}

// A *band* is the rows of a part that one task takes. Bands are numbered through the whole batch.
struct Part {
  Team& team;
  Size number, first_row, rows, first_band, bands;
};

class Parts {
 public:
  Parts(Team& team, const Loop& loop)
      : team_(team),
        count_(SuitsOwnParts(loop, team.size()) ? team.size() : 1),
        bands_{loop.batch,
               RoundUp(CeilDiv(loop.batch, std::max<Size>(4, CeilDiv(loop.batch, 16))), count_)} {}

  Size count() const { return count_; }
  const Spans& bands() const { return bands_; }
  int seats() const { return count_ == 1 ? team_.size() : 1; }  // Those of each part's team.
  Size most_rows() const { return CeilDiv(bands_.total, count_); }
  Size rows(Size number) const { return Spans{bands_.total, count_}.size(number); }

  // Calls f(part) for each part. It must not allocate or throw.
  template <typename F>
  void For(const F& f) const {
    if (count_ == 1) return f(Part{team_, 0, 0, bands_.total, 0, bands_.count});
    team_.For(count_, [&](Size number, int) {
      Team alone(1, 0);
      const Size bands = bands_.count / count_, first = number * bands;
      f(Part{alone, number, bands_.begin(first), rows(number), first, bands});
    });
  }

 private:
  Team& team_;
  const Size count_;
  const Spans bands_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
