// A convolution as a product whose rows are its patches. They are laid out a few at a time, and
// multiplied while they are in the cache.
#pragma once

#include "engine/choice.h"
#include "engine/engine.h"

namespace compressproj::COMPRESSPROJ_ISA {

[[gnu::flatten]] inline void WritePatch(const Patches& sizes, const float* example,
                                        const std::int32_t* places, float* patch) {
  const Size channels = sizes.channels;
  for (Size tap = 0; tap < sizes.taps; ++tap, patch += channels) {
    const float* from = places[tap] < 0 ? nullptr : example + places[tap] * channels;
    // The last vector may run on into the next tap, or into the padding of the row.
    ForVectors(0, channels,
               [&](Size c, auto n) { Store(patch + c, from ? Load(from + c, n) : Vec{}); });
  }
}

// Takes the patches of all the examples through one buffer, some rows at a time.
class PatchBuffer {
 public:
  PatchBuffer(Workspace& workspace, const Patches& sizes, Size least_rows)
      : total(sizes.batch * sizes.patches),
        most(std::min(total,
                      RoundUp(std::max(least_rows, kCacheFloats / (sizes.channels * sizes.taps)),
                              4 * kLine))),
        team_(workspace.team),
        sizes_(sizes),
        stride_(RoundUp(sizes.channels * sizes.taps + kLanes, kLine) | kLine),
        floats_(workspace.Allocate<float>(most * stride_)) {}

  Out rows() const { return {floats_, stride_}; }

  void Fill(const float* x, Size first, Size count) const {
    const Spans spans{count, std::min<Size>(count, 2 * team_.size())};
    team_.For(spans.count, [&](Size span, int) {
      for (Size r = spans.begin(span); r < spans.begin(span + 1); ++r) {
        WritePatch(sizes_, x + Example(first + r), Places(first + r), rows()[r]);
      }
    });
  }

  // Patches overlap, so the threads divide the channels among them.
  void AddTo(float* dx, Size first, Size count) const {
    const Size lines = CeilDiv(sizes_.channels, kLine);
    const Spans spans{lines, std::min<Size>(lines, team_.size())};
    team_.For(spans.count, [&](Size span, int) {
      const Size end = std::min(sizes_.channels, spans.begin(span + 1) * kLine);
      for (Size r = 0; r < count; ++r) {
        float* example = dx + Example(first + r);
        const std::int32_t* places = Places(first + r);
        for (Size tap = 0; tap < sizes_.taps; ++tap) {
          if (places[tap] < 0) continue;
          Add(rows()[r] + tap * sizes_.channels, spans.begin(span) * kLine, end,
              example + places[tap] * sizes_.channels);
        }
      }
    });
  }

  const Size total, most;  // The rows in all, and in the buffer.

 private:
  Size Example(Size row) const { return row / sizes_.patches * sizes_.positions * sizes_.channels; }
  const std::int32_t* Places(Size row) const {
    return sizes_.places + row % sizes_.patches * sizes_.taps;
  }

  Team& team_;
  const Patches sizes_;
  const Size stride_;
  float* const floats_;
};

inline void Convolve(Workspace& workspace, const Matrix& matrix, const Patches& sizes,
                     bool transposed, const float* from, float* to) {
  Team& team = workspace.team;
  if (transposed) ZeroAll(team, to, sizes.batch * sizes.positions * sizes.channels);
  const PatchBuffer buffer(workspace, sizes, 128);
  const Size total = buffer.total, most = buffer.most, outputs = matrix.outputs;
  if (total == 0) return;
  const auto product = PrepareProduct(workspace, matrix, {transposed, most, CeilDiv(total, most)});
  const Size floats = std::max(product->ScratchFloats(most, team.size()),
                               product->ScratchFloats((total - 1) % most + 1, team.size()));
  Scratch scratch{workspace.Allocate<float>(floats)};
  for (Size first = 0; first < total; first += most) {
    const Size count = std::min(most, total - first);
    if (transposed) {
      product->Run(team, count, {from + first * outputs, outputs}, buffer.rows(), scratch);
      buffer.AddTo(to, first, count);
    } else {
      buffer.Fill(from, first, count);
      product->Run(team, count, buffer.rows(), {to + first * outputs, outputs}, scratch);
    }
  }
}

// Hands out the same memory again after each Rewind, to a caller that asks for the same sizes.
class RepeatingArena final : public Arena {
 public:
  explicit RepeatingArena(Arena& source) : source_(source) {}

  void Rewind() { next_ = 0; }

  void* AllocateBytes(Size bytes) override {
    if (next_ == held_.size()) held_.push_back({nullptr, -1});
    auto& [memory, size] = held_[next_++];
    if (size < bytes) memory = source_.AllocateBytes(size = bytes);
    return memory;
  }

  void Hold(std::shared_ptr<const void> plan) override { source_.Hold(std::move(plan)); }

 private:
  Arena& source_;
  std::vector<std::pair<void*, Size>> held_;
  std::size_t next_ = 0;
};

inline void ConvolveGradient(Workspace& workspace, const Matrix& matrix, const Patches& sizes,
                             const float* x, const float* dy, float* dvalues) {
  const PatchBuffer buffer(workspace, sizes, 1024);  // Each gradient ends by spreading its sums.
  float* term = workspace.Allocate<float>(matrix.value_count);
  RepeatingArena arena(workspace.arena);
  Workspace repeating{workspace.team, arena};
  const Spans spans = Spans::OfAtMost(matrix.value_count, kCacheFloats / 4);
  ZeroAll(workspace.team, dvalues, matrix.value_count);
  for (Size first = 0; first < buffer.total; first += buffer.most) {
    const Size count = std::min(buffer.most, buffer.total - first);
    buffer.Fill(x, first, count);
    arena.Rewind();
    const In doutputs{dy + first * matrix.outputs, matrix.outputs};
    WeightGradient(repeating, matrix, count, buffer.rows(), doutputs, term, false);
    workspace.team.For(spans.count, [&](Size span, int) {
      Add(term, spans.begin(span), spans.begin(span + 1), dvalues);
    });
  }
}

}  // namespace compressproj::COMPRESSPROJ_ISA
