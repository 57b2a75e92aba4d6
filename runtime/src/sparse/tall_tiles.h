// A *tall tile* has four times the rows of the other sparse kernels' tiles. The kernels for single
// weights use it, so that each index and weight that they load serves many rows.
#pragma once

#include "base/matrix.h"
#include "base/team.h"
#include "base/tiles.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr int kTallVectors = 8;
constexpr Size kTall = kTallVectors * kLanes;  // The rows in a tall tile.

// Making the lists pays from a few tiles on. With AVX-512 these kernels have not been timed.
inline bool SuitsTallTiles(const Matrix& matrix, Size rows, Size calls) {
  return kLanes == 8 && matrix.height == 1 && matrix.width == 1 && rows >= kTall / 2 &&
         rows * calls >= 4 * kTall;
}

inline void PackTall(Team& team, In x, Size rows, Size features, float* tile) {
  team.For(CeilDiv(features, kPackSpan), [&](Size span, int) {
    const Size first = span * kPackSpan;
    ToTile(x.At(0, first), rows, std::min(kPackSpan, features - first),
           {tile + first * kTall, kTall});
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
