// Lays out the patches of a convolution as rows, so that a product can multiply them.
#pragma once

#include "base/tiles.h"
#include "engine/engine.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Moves kLanes channels of up to kLanes taps at a time, by a transpose. The vector of a channel's
// last taps may run on into the next channels. So those taps go first, and the channels go in
// order.
[[gnu::flatten]] inline void WritePatch(const Patches& sizes, const float* example,
                                        const std::int32_t* places, float* patch) {
  const Size taps = sizes.taps, channels = sizes.channels;
  for (Size channel = 0; channel < channels; channel += kLanes) {
    const Size count = std::min<Size>(kLanes, channels - channel);
    for (Size tap = RoundUp(taps, kLanes) - kLanes; tap >= 0; tap -= kLanes) {
      Vec v[kLanes];
      Unroll<kLanes>([&](auto i) {
        const bool inside = tap + i < taps && places[tap + i] >= 0;
        v[i] = inside ? Load(example + places[tap + i] * channels + channel, count) : Vec{};
      });
      Transpose(v);
      Unroll<kLanes>([&](auto i) {
        const Size first = (channel + i) * taps + tap;
        if (i < count) Store(patch + first, v[i], channels * taps - first);
      });
    }
  }
}

[[gnu::flatten]] inline void AddPatch(const Patches& sizes, const float* dpatch,
                                      const std::int32_t* places, Size channel, float* dexample) {
  const Size taps = sizes.taps, channels = sizes.channels;
  const Size count = std::min<Size>(kLanes, channels - channel);
  for (Size tap = 0; tap < taps; tap += kLanes) {
    Vec v[kLanes];
    Unroll<kLanes>([&](auto i) {
      const Size first = (channel + i) * taps + tap;
      v[i] = i < count ? Load(dpatch + first, channels * taps - first) : Vec{};
    });
    Transpose(v);
    Unroll<kLanes>([&](auto i) {
      if (tap + i >= taps || places[tap + i] < 0) return;
      float* p = dexample + places[tap + i] * channels + channel;
      Store(p, Load(p, count) + v[i], count);
    });
  }
}

inline void WritePatches(Workspace& workspace, const Patches& sizes, const float* x, float* y) {
  const Spans spans = Spans::OfAtMost(sizes.batch * sizes.patches, 64);
  workspace.team.For(spans.count, [&](Size span, int) {
    for (Size row = spans.begin(span); row < spans.begin(span + 1); ++row) {
      WritePatch(sizes, x + row / sizes.patches * sizes.positions * sizes.channels,
                 sizes.places + row % sizes.patches * sizes.taps,
                 y + row * sizes.channels * sizes.taps);
    }
  });
}

// Patches overlap, so a task takes all the patches of one example.
inline void AddPatches(Workspace& workspace, const Patches& sizes, const float* dy, float* dx) {
  const Size features = sizes.positions * sizes.channels, width = sizes.channels * sizes.taps;
  workspace.team.For(sizes.batch, [&](Size example, int) {
    Zero(dx + example * features, features);
    for (Size patch = 0; patch < sizes.patches; ++patch) {
      for (Size channel = 0; channel < sizes.channels; channel += kLanes) {
        AddPatch(sizes, dy + (example * sizes.patches + patch) * width,
                 sizes.places + patch * sizes.taps, channel, dx + example * features);
      }
    }
  });
}

}  // namespace compressproj::COMPRESSPROJ_ISA
