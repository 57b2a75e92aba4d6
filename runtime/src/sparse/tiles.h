// The tiles of the sparse kernels. An entry finds its input for all the rows of a tile in one
// place.
#pragma once

#include "sparse/pattern.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kTile = 2 * kLanes;  // The rows in a tile.
constexpr int kPanelVectors = kPanel / kLanes;

// Returns the rows in a chunk.
inline Size SparseChunk(const Pattern& pattern, Size rows) {
  constexpr Size kFloats = kLanes == 16 ? kCacheFloats : kCacheFloats / 2;  // as the caches go
  const Size tiles = std::clamp<Size>(kFloats / (pattern.inputs() * kTile), 1, 8);
  return std::min(tiles * kTile, RoundUp(rows, kTile));
}

// Fills one span of kPackSpan features of a tile, with zeros past the matrix's inputs.
inline void PackSparseInputs(const Pattern& pattern, In x, Size rows, Size span, Out tile) {
  const Size begin = span * kPackSpan, end = std::min(pattern.inputs(), begin + kPackSpan);
  const Size real = std::clamp(pattern.matrix.inputs, begin, end);
  if (real > begin) ToTile(x.At(0, begin), rows, real - begin, tile.At(begin, 0));
  Zero(tile[real], (end - real) * tile.stride);
}

}  // namespace compressproj::COMPRESSPROJ_ISA
