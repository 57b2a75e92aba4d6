// Moves data between row-major arrays and tiles, which hold a few rows as [feature][row].
#pragma once

#include "vec.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kCacheFloats = 128 * 1024;  // what a product plans to keep in a core's own cache
constexpr Size kPackRun = 256;             // features that one task packs

// to[f][r] = from[r][f] for f < features. Rows are padded with zeros to a whole vector.
[[gnu::flatten]] inline void ToTile(In from, Size rows, Size features, Out to) {
  for (Size r = 0; r < rows; r += kLanes) {
    for (Size f = 0; f < features; f += kLanes) {
      Vec v[kLanes];
      const Size count = features - f;
      if (count >= kLanes) {
        Unroll<kLanes>([&](auto i) { v[i] = r + i < rows ? Load(from[r + i] + f) : Vec{}; });
        Transpose(v);
        Unroll<kLanes>([&](auto i) { Store(to[f + i] + r, v[i]); });
      } else {
        for (int i = 0; i < kLanes; ++i) v[i] = r + i < rows ? Load(from[r + i] + f, count) : Vec{};
        Transpose(v);
        for (int i = 0; i < count; ++i) Store(to[f + i] + r, v[i]);
      }
    }
  }
}

// to[r][f] = the sum of from[f][r] over `parts` tiles that lie `gap` apart. A tile holds whole
// vectors of both features and rows.
[[gnu::flatten]] inline void FromTile(In from, Size rows, Size features, Out to, Size parts = 1,
                                      Size gap = 0) {
  for (Size r = 0; r < rows; r += kLanes) {
    for (Size f = 0; f < features; f += kLanes) {
      Vec v[kLanes];
      Unroll<kLanes>([&](auto i) { v[i] = Load(from[f + i] + r); });
      for (Size part = 1; part < parts; ++part) {
        Unroll<kLanes>([&](auto i) { v[i] += Load(from[f + i] + r + part * gap); });
      }
      Transpose(v);
      Unroll<kLanes>([&](auto i) {
        if (r + i < rows) Store(to[r + i] + f, v[i], features - f);
      });
    }
  }
}

// Cuts `total` into `count` runs of nearly equal size.
struct Runs {
  Size total, count;

  static Runs OfAtMost(Size total, Size most) { return {total, CeilDiv(total, most)}; }
  Size begin(Size i) const { return total * i / count; }
  Size size(Size i) const { return begin(i + 1) - begin(i); }
  Size largest() const { return count ? CeilDiv(total, count) : 0; }
};

// y = x W or x Wᵀ, for a number of rows that is fixed when the weights are prepared.
class Product {
 public:
  virtual ~Product() = default;
  virtual void Run(In x, Out y) = 0;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
