// How the dense kernels cut up a matrix. In this folder a block is a diagonal block, and a dense
// matrix has just one.
//
// A *slice* is up to kSlice neighbouring features of the result, all of one block and group. The
// *depth* of a product is the features that it sums over, and a *piece* is a span of the depth.
// Packed weights are [piece][slice][depth][kSlice], so the kernel reads them from front to back:
//
//              slice 0  slice 1  slice 2
//             +--------+--------+-----+..+
//    piece 0  |  1st   |  2nd   | 3rd    :     Each box is stored row by row. The last slice
//             +--------+--------+-----+..+     is padded to the full width.
//    piece 1  |  4th   |  5th   | 6th    :
//             +--------+--------+-----+..+
#pragma once

#include "base/matrix.h"
#include "base/vec.h"

namespace compressproj::COMPRESSPROJ_ISA {

#if defined(__wasm__)
constexpr int kSliceVectors = 4;  // Loading an input costs more there, so each serves more weights.
#else
constexpr int kSliceVectors = 2;
#endif
constexpr Size kSlice = kSliceVectors * kLanes;

// A *side* is the inputs or the outputs. In each of its groups, each block has `size` features.
struct Side {
  Size groups, blocks, size;

  Size feature(Size group, Size block, Size i) const { return (group * blocks + block) * size + i; }
};

// Slices are numbered through the groups first, so that a thread's share of them is all the gates
// of some units.
struct Slices {
  Side side;

  struct Slice {
    Size block, column, feature, count;  // `column` counts within the block.
  };

  Size per_block() const { return side.groups * CeilDiv(side.size, kSlice); }
  Size count() const { return side.blocks * per_block(); }
  Slice operator[](Size index) const {
    const Size block = index / per_block(), within = index % per_block();
    const Size group = within % side.groups, first = within / side.groups * kSlice;
    return {block, group * side.size + first, side.feature(group, block, first),
            std::min(kSlice, side.size - first)};
  }
};

inline Side InputSide(const Layout& m) { return {1, m.blocks, m.inputs / m.blocks}; }
inline Side OutputSide(const Layout& m) {
  return m.blocks == 1 ? Side{1, 1, m.outputs} : Side{m.groups, m.blocks, m.units() / m.blocks};
}

}  // namespace compressproj::COMPRESSPROJ_ISA
