// Zoneout holds on to a share of the old state:  state' = held · old + (1 - held) · new.
#pragma once

#include "cells/step.h"

namespace compressproj::COMPRESSPROJ_ISA {

// The shares of one row of a state: one for each feature, or else `rate` for all.
struct Held {
  const float* shares;
  float rate;

  Vec At(Size u, Size count) const { return shares ? Load(shares + u, count) : Splat(rate); }
};

[[gnu::flatten]] inline void ZoneOut(Held held, const float* old, Size begin, Size end,
                                     float* state) {
  ForVectors(begin, end, [&](Size u, auto n) {
    const Vec share = held.At(u, n);
    Store(state + u, share * Load(old + u, n) + (1.0f - share) * Load(state + u, n), n);
  });
}

// Leaves the gradient of the new state in `dstate`, and moves that of the old one to `dold`.
[[gnu::flatten]] inline void ZoneOutGradient(Held held, Size begin, Size end, float* dstate,
                                             float* dold) {
  ForVectors(begin, end, [&](Size u, auto n) {
    const Vec share = held.At(u, n), arriving = Load(dstate + u, n);
    Store(dold + u, share * arriving, n);
    Store(dstate + u, (1.0f - share) * arriving, n);
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
