// The product with a dense or block-diagonal matrix, or with its transpose.
#pragma once

#include "dense_kernel.h"
#include "dense_weights.h"

namespace compressproj::COMPRESSPROJ_ISA {

// One side of a block-diagonal matrix: in each of `groups`, each block has `size` features.
struct Side {
  Size groups, blocks, size;

  Size feature(Size group, Size block, Size i) const { return (group * blocks + block) * size + i; }
};

// A slice is up to kSlice outputs of one block and group. Slices run through the groups first,
// so that a thread's share of them is all the gates of some units.
struct Slices {
  Side side;

  struct Slice {
    Size block, column, feature, count;  // `column` counts within the block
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

class DenseProduct : public Product {
 public:
  // `calls` is how often Run will be called.
  DenseProduct(Workspace& workspace, const Matrix& matrix, bool transposed, Size rows, Size calls)
      : team_(workspace.team),
        weights_(workspace, matrix),
        transposed_(transposed),
        in_(transposed ? OutputSide(matrix) : InputSide(matrix)),
        slices_{transposed ? InputSide(matrix) : OutputSide(matrix)},
        bundle_(std::clamp<Size>(slices_.count() / (4 * team_.size()), 1, kBundle)),
        tiles_(Runs::OfAtMost(rows, kDenseRows)),
        packed_once_(calls > 1 || tiles_.count > kFewTiles),
        pieces_(Runs::OfAtMost(in_.groups * in_.size, packed_once_ ? 1024 : 256)),
        chunks_(Runs::OfAtMost(tiles_.count, ChunkTiles())) {
    const Size depth = pieces_.largest(), total = slices_.count();
    x_ = workspace.Allocate<float>(in_.blocks * chunks_.largest() * depth * kDenseTile);
    packed_ = workspace.Allocate<float>(
        kSlice * (packed_once_ ? total * pieces_.total : team_.size() * bundle_ * depth));
    for (Size piece = 0; packed_once_ && piece < pieces_.count; ++piece) {
      team_.For(CeilDiv(total, bundle_),
                [&](Size bundle, int) { Pack(piece, bundle, Packed(piece, bundle * bundle_)); });
    }
  }

  void Run(In x, Out y) override {
    for (Size chunk = 0; chunk < chunks_.count; ++chunk) {
      backwards_ = !backwards_;  // Begin with the weights that the last pass left in the cache.
      for (Size piece = 0; piece < pieces_.count; ++piece) {
        PackInputs(x, chunk, piece);
        if (packed_once_) {
          const auto task = [&](Size s, int) { Multiply(chunk, piece, s, Packed(piece, s), y); };
          team_.For(slices_.count(), task, backwards_);
          continue;
        }
        team_.For(CeilDiv(slices_.count(), bundle_), [&](Size bundle, int seat) {
          float* own = packed_ + seat * bundle_ * pieces_.largest() * kSlice;
          for (Size i = 0, count = Pack(piece, bundle, own); i < count; ++i) {
            Multiply(chunk, piece, bundle * bundle_ + i, own + i * pieces_.size(piece) * kSlice, y);
          }
        });
      }
    }
  }

 private:
  static constexpr Size kBundle = 256 / kSlice;  // the most slices that are packed together
  static constexpr Size kFewTiles = 32;  // Up to here, weights are packed as they are needed.

  Size ChunkTiles() const {
    if (!packed_once_) return kFewTiles;
    const Size own_blocks = CeilDiv(in_.blocks, team_.size());
    return std::max<Size>(kCacheFloats / (own_blocks * pieces_.largest() * kDenseTile), 4);
  }

  float* Packed(Size piece, Size slice) const {
    return packed_ +
           (pieces_.begin(piece) * slices_.count() + slice * pieces_.size(piece)) * kSlice;
  }

  float* Tile(Size block, Size tile) const {
    return x_ + (block * chunks_.largest() + tile) * pieces_.largest() * kDenseTile;
  }

  // Writes the slices of a bundle as [slice][depth][kSlice], and returns how many there are.
  [[gnu::flatten]] Size Pack(Size piece, Size bundle, float* to) const {
    const Size first = pieces_.begin(piece), depth = pieces_.size(piece);
    const Size count = std::min(bundle_, slices_.count() - bundle * bundle_);
    Slices::Slice slices[kBundle];
    for (Size s = 0; s < count; ++s) slices[s] = slices_[bundle * bundle_ + s];
    if (transposed_) {
      for (Size s = 0; s < count; ++s)
        PackTransposed(slices[s], first, depth, to + s * depth * kSlice);
      return count;
    }
    for (Size k = 0; k < depth; ++k) {
      DenseWeights::Row row{};
      for (Size s = 0; s < count; ++s) {
        const auto& slice = slices[s];
        if (s == 0 || slice.block != slices[s - 1].block)
          row = weights_.row(slice.block, first + k);
        for (Size j = 0; j < kSlice; j += kLanes) {
          if (j % kLine == 0) Prefetch(row.values, 4 * weights_.outputs + slice.column + j);
          Store(to + (s * depth + k) * kSlice + j, row.Read(slice.column + j, slice.count - j));
        }
      }
    }
    return count;
  }

  void PackTransposed(const Slices::Slice& slice, Size first, Size depth, float* to) const {
    for (Size j = 0; j < kSlice; j += kLanes) {
      DenseWeights::Row rows[kLanes];  // Past the slice's end, its last row stands in.
      for (int i = 0; i < kLanes; ++i) {
        rows[i] = weights_.row(slice.block, slice.column + std::min(j + i, slice.count - 1));
      }
      for (Size k = 0; k < depth; k += kLanes) {
        Vec v[kLanes];
        Unroll<kLanes>([&](auto i) { v[i] = rows[i].Read(first + k, depth - k); });
        Transpose(v);
        Unroll<kLanes>([&](auto i) {
          if (k + i < depth) Store(to + (k + i) * kSlice + j, v[i]);
        });
      }
    }
  }

  void PackInputs(In x, Size chunk, Size piece) {
    const Size tiles = chunks_.size(chunk), first = pieces_.begin(piece);
    const Size depth = pieces_.size(piece), runs = CeilDiv(depth, kPackRun);
    team_.For(in_.blocks * tiles * runs, [&](Size task, int) {
      const Size block = task / (tiles * runs), tile = task / runs % tiles;
      const Size index = chunks_.begin(chunk) + tile;
      const Size end = std::min(depth, (task % runs + 1) * kPackRun);
      for (Size k = task % runs * kPackRun, count; k < end; k += count) {
        const Size group = (first + k) / in_.size, i = (first + k) % in_.size;
        count = std::min(end - k, in_.size - i);
        ToTile(x.At(tiles_.begin(index), in_.feature(group, block, i)), tiles_.size(index), count,
               {Tile(block, tile) + k * kDenseTile, kDenseTile});
      }
    });
  }

  void Multiply(Size chunk, Size piece, Size index, const float* packed, Out y) const {
    const auto slice = slices_[index];
    const Size tiles = chunks_.size(chunk), depth = pieces_.size(piece);
    // The tiles share the fetching of the next slice. A single one just runs ahead of itself.
    const Size pace = CeilDiv(kSlice, tiles), next = (backwards_ ? -depth : depth) * kSlice;
    for (Size tile = 0; tile < tiles; ++tile) {
      const Size t = chunks_.begin(chunk) + tile;
      const Size ahead = tiles == 1 ? 512 : next + std::min(tile * pace, kSlice - pace) * depth;
      MultiplyDense(tiles_.size(t),
                    {Tile(slice.block, tile), packed, depth, y.At(tiles_.begin(t), slice.feature),
                     slice.count, piece > 0, ahead, pace});
    }
  }

  Team& team_;
  const DenseWeights weights_;
  const bool transposed_;
  const Side in_;
  const Slices slices_;
  const Size bundle_;  // so few slices that every thread gets some
  const Runs tiles_;   // of the rows
  const bool packed_once_;
  const Runs pieces_;  // of a block's inputs
  const Runs chunks_;  // of the tiles
  float *x_, *packed_;
  bool backwards_ = false;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
