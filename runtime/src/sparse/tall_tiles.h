// A *tall tile* has as many rows as a product is given at once, up to 64 or so. The kernels for
// single weights use it, so that each index and weight that they load serves all those rows.
#pragma once

#include "base/matrix.h"
#include "base/team.h"
#include "base/tiles.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr int kTallVectors = kLanes == 16 ? 4 : 8;
constexpr Size kTall = kTallVectors * kLanes;  // The most rows in a tall tile.

// Returns the rows in each tall tile of a product, which is also the tile's stride.
inline Size TallRows(Size rows) { return RoundUp(Spans::OfAtMost(rows, kTall).largest(), kLanes); }

// Making the lists pays from a few tiles on. They count in 32 bits.
inline bool SuitsTallTiles(const Matrix& matrix, Size rows, Size calls) {
  return matrix.height == 1 && matrix.width == 1 && rows > kLanes / 2 && rows * calls >= 128 &&
         matrix.value_count < Size{1} << 31;
}

// Of features in several `groups`, a thread takes those of the units that it has just worked on.
inline void PackTall(Team& team, In x, Size rows, Size features, Size groups, Out tile) {
  const Size in_group = RoundUp(CeilDiv(features / groups, kPackSpan), team.size());
  const Spans spans{CeilDiv(features, kLine), groups * in_group};
  team.For(spans.count, [&](Size task, int) {
    const Size span = task % groups * in_group + task / groups;
    const Size first = spans.begin(span) * kLine;
    const Size count = std::min(spans.size(span) * kLine, features - first);
    ToTile(x.At(0, first), rows, count, tile.At(first, 0));
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
