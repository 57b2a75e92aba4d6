// The product with a dense or block-diagonal matrix, or with its transpose.
#pragma once

#include "base/product.h"
#include "dense/kernel.h"
#include "dense/packing.h"

namespace compressproj::COMPRESSPROJ_ISA {

// If the weights will meet many tiles, they are packed once, when the product is prepared. If not,
// a run packs each bundle into scratch just before it multiplies by it.
class DenseProduct final : public Product {
 public:
  DenseProduct(Workspace& workspace, const Matrix& matrix, const Usage& usage)
      : weights_(workspace, matrix),
        transposed_(usage.transposed),
        in_(transposed_ ? OutputSide(matrix) : InputSide(matrix)),
        slices_{transposed_ ? InputSide(matrix) : OutputSide(matrix)},
        packed_once_(usage.calls > 1 || CeilDiv(usage.rows, kDenseRows) > kFewTiles),
        pieces_(Spans::OfAtMost(in_.groups * in_.size, packed_once_ ? 1024 : 256)) {
    if (!packed_once_) return;
    const Size bundle = BundleSize(workspace.team.size());
    float* packed = workspace.Allocate<float>(kSlice * slices_.count() * pieces_.total);
    for (Size piece = 0; piece < pieces_.count; ++piece) {
      workspace.team.For(CeilDiv(slices_.count(), bundle), [&](Size task, int) {
        Pack(piece, task * bundle, bundle, packed + Offset(piece, task * bundle));
      });
    }
    packed_ = packed;
  }

  // Scratch holds the tiles of one chunk and piece, and then a bundle for each seat that packs.
  Size ScratchFloats(Size rows, int seats) const override {
    return TileFloats(Cut(rows, seats)) + (packed_once_ ? 0 : seats * BundleFloats(seats));
  }

  void Run(Team& team, Size rows, In x, Out y, Scratch& scratch) const override {
    if (packed_once_ && rows <= kUntiledRows && in_.groups == 1) {
      return RunUntiled(team, rows, x, y, scratch.Turn());
    }
    const Tiling tiling = Cut(rows, team.size());
    for (Size chunk = 0; chunk < tiling.chunks.count; ++chunk) {
      const bool backwards = scratch.Turn();
      for (Size piece = 0; piece < pieces_.count; ++piece) {
        const Sweep sweep{tiling.tiles,
                          tiling.chunks.begin(chunk),
                          tiling.chunks.size(chunk),
                          piece,
                          pieces_.size(piece),
                          scratch.floats,
                          pieces_.largest() * kDenseTile,
                          backwards};
        FillTiles(team, sweep, x);
        if (packed_once_) {
          const float* packed = packed_ + Offset(piece, 0);
          const auto task = [&](Size s, int) {
            Multiply(sweep, s, packed + s * sweep.depth * kSlice, y);
          };
          team.For(slices_.count(), task, backwards);
        } else {
          PackAndMultiply(team, sweep, scratch.floats + TileFloats(tiling), y);
        }
      }
    }
  }

 private:
  static constexpr Size kFewTiles = 32;

  struct Tiling {
    Spans tiles;   // They cut the rows.
    Spans chunks;  // They cut the tiles.
  };

  // A *sweep* takes the tiles of one chunk through one piece of every slice.
  struct Sweep {
    Spans tiles;
    Size first_tile, tile_count, piece, depth;
    float* memory;  // [block][tile][tile_floats]
    Size tile_floats;
    bool backwards;

    float* Tile(Size block, Size tile) const {
      return memory + (block * tile_count + tile) * tile_floats;
    }
  };

  Tiling Cut(Size rows, int seats) const {
    const Spans tiles = Spans::OfAtMost(rows, kDenseRows);
    if (!packed_once_) return {tiles, Spans::OfAtMost(tiles.count, kFewTiles)};
    const Size own_blocks = CeilDiv(in_.blocks, seats);
    const Size fitting = kCacheFloats / (own_blocks * pieces_.largest() * kDenseTile);
    return {tiles, Spans::OfAtMost(tiles.count, std::max<Size>(fitting, 4))};
  }

  Size TileFloats(const Tiling& tiling) const {
    return RoundUp(in_.blocks * tiling.chunks.largest() * pieces_.largest() * kDenseTile, kLine);
  }

  // Bundles are small enough that every seat gets a few.
  Size BundleSize(int seats) const {
    return std::clamp<Size>(slices_.count() / (4 * seats), 1, kBundle);
  }
  Size BundleFloats(int seats) const { return BundleSize(seats) * pieces_.largest() * kSlice; }

  // Where a piece of a slice begins among the packed weights.
  Size Offset(Size piece, Size slice) const {
    return (pieces_.begin(piece) * slices_.count() + slice * pieces_.size(piece)) * kSlice;
  }

  // Packs a piece of up to `most` slices, and returns how many there were.
  Size Pack(Size piece, Size first_slice, Size most, float* to) const {
    const Size first = pieces_.begin(piece), depth = pieces_.size(piece);
    const Size count = std::min(most, slices_.count() - first_slice);
    Slices::Slice slices[kBundle];
    for (Size s = 0; s < count; ++s) slices[s] = slices_[first_slice + s];
    if (transposed_) {
      for (Size s = 0; s < count; ++s) {
        PackTransposed(weights_, slices[s], first, depth, to + s * depth * kSlice);
      }
    } else {
      PackBundle(weights_, slices, count, first, depth, to);
    }
    return count;
  }

  void RunUntiled(Team& team, Size rows, In x, Out y, bool backwards) const {
    const auto multiply = rows == 1 ? MultiplyUntiled<1> : MultiplyUntiled<kUntiledRows>;
    for (Size piece = 0; piece < pieces_.count; ++piece) {
      const Size first = pieces_.begin(piece), depth = pieces_.size(piece);
      const float* packed = packed_ + Offset(piece, 0);
      const auto task = [&](Size index, int) {
        const auto slice = slices_[index];
        multiply(x.At(0, in_.feature(0, slice.block, first)), packed + index * depth * kSlice,
                 depth, y.At(0, slice.feature), slice.count, piece > 0);
      };
      team.For(slices_.count(), task, backwards);
    }
  }

  void FillTiles(Team& team, const Sweep& sweep, In x) const {
    const Size tiles = sweep.tile_count, first = pieces_.begin(sweep.piece);
    const Size spans = CeilDiv(sweep.depth, kPackSpan);
    team.For(in_.blocks * tiles * spans, [&](Size task, int) {
      const Size block = task / (tiles * spans), tile = task / spans % tiles;
      const Size index = sweep.first_tile + tile;
      const Size end = std::min(sweep.depth, (task % spans + 1) * kPackSpan);
      for (Size k = task % spans * kPackSpan, count; k < end; k += count) {
        const Size group = (first + k) / in_.size, i = (first + k) % in_.size;
        count = std::min(end - k, in_.size - i);
        ToTile(x.At(sweep.tiles.begin(index), in_.feature(group, block, i)),
               sweep.tiles.size(index), count,
               {sweep.Tile(block, tile) + k * kDenseTile, kDenseTile});
      }
    });
  }

  void PackAndMultiply(Team& team, const Sweep& sweep, float* bundles, Out y) const {
    const Size bundle = BundleSize(team.size()), floats = BundleFloats(team.size());
    team.For(CeilDiv(slices_.count(), bundle), [&](Size task, int seat) {
      float* own = bundles + seat * floats;
      for (Size i = 0, count = Pack(sweep.piece, task * bundle, bundle, own); i < count; ++i) {
        Multiply(sweep, task * bundle + i, own + i * sweep.depth * kSlice, y);
      }
    });
  }

  void Multiply(const Sweep& sweep, Size index, const float* packed, Out y) const {
    const auto slice = slices_[index];
    const Size tiles = sweep.tile_count, depth = sweep.depth;
    // The tiles share the prefetching of the next slice. A single tile prefetches within its own.
    const Size pace = CeilDiv(kSlice, tiles), next = (sweep.backwards ? -depth : depth) * kSlice;
    for (Size tile = 0; tile < tiles; ++tile) {
      const Size t = sweep.first_tile + tile;
      const Size ahead = tiles == 1 ? 512 : next + std::min(tile * pace, kSlice - pace) * depth;
      MultiplyDense(sweep.tiles.size(t), {sweep.Tile(slice.block, tile), packed, depth,
                                          y.At(sweep.tiles.begin(t), slice.feature), slice.count,
                                          sweep.piece > 0, ahead, pace});
    }
  }

  const DenseWeights weights_;
  const bool transposed_;
  const Side in_;
  const Slices slices_;
  const bool packed_once_;
  const Spans pieces_;
  const float* packed_ = nullptr;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
