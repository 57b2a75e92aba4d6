// A *tile* is a few rows, transposed, so that the values of one feature lie side by side:
//
//   rows     a0 a1 a2 a3        tile     a0 b0 c0 0      The stride of a tile is a whole
//            b0 b1 b2 b3                 a1 b1 c1 0      number of vectors.
//            c0 c1 c2 c3                 a2 b2 c2 0
//                                        a3 b3 c3 0
//
// A *chunk* is the tiles that go through the weights together, as many as stay in the cache.
#pragma once

#include "base/rows.h"
#include "base/team.h"
#include "base/vec.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kCacheFloats = 128 * 1024;  // What a product plans to keep in a core's own cache.
constexpr Size kPackSpan = 256;            // The features that one task moves into a tile.

inline void ZeroAll(Team& team, float* floats, Size count) {
  const Spans spans = Spans::OfAtMost(count, kCacheFloats);
  team.For(spans.count,
           [&](Size span, int) { Zero(floats + spans.begin(span), spans.size(span)); });
}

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

}  // namespace compressproj::COMPRESSPROJ_ISA
