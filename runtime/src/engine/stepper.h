// What the forward and the backward loop share.
#pragma once

#include <memory>
#include <vector>

#include "cells/halves.h"
#include "cells/normalization.h"
#include "cells/zoneout.h"
#include "engine/choice.h"
#include "engine/gatewise.h"
#include "engine/parts.h"

namespace compressproj::COMPRESSPROJ_ISA {

// A product that runs at every step, with scratch for each part. An empty one stands for a matrix
// that the loop does not have or does not need.
class LoopProduct {
 public:
  LoopProduct() = default;
  LoopProduct(Workspace& workspace, const Parts& parts, std::unique_ptr<const Product> product)
      : product_(std::move(product)) {
    for (Size number = 0; number < parts.count(); ++number) {
      const Size floats = product_->ScratchFloats(parts.rows(number), parts.seats());
      scratch_.push_back({workspace.Allocate<float>(floats)});
    }
  }

  explicit operator bool() const { return product_ != nullptr; }

  // x and y are those of the whole batch.
  void Run(const Part& part, In x, Out y) {
    product_->Run(part.team, part.rows, x.At(part.first_row, 0), y.At(part.first_row, 0),
                  scratch_[part.number]);
  }

 private:
  std::unique_ptr<const Product> product_;
  std::vector<Scratch> scratch_;
};

// Steps are counted in the order in which the forward loop takes them.
class Stepper {
 protected:
  Stepper(Workspace& workspace, const Loop& loop)
      : workspace_(workspace),
        loop_(loop),
        h_(loop.recurrent.inputs),
        units_(loop.units()),
        gates_(loop.recurrent.outputs),
        c_(loop.lstm() ? units_ : 0),
        kept_(loop.cell == CellKind::kElman ? 0 : units_),
        parts_(workspace.team, loop),
        bands_(parts_.bands()),
        halves_(kHalves[static_cast<int>(loop.cell)]),
        zeros_(workspace.Allocate<float>(std::max(h_, gates_))) {
    Zero(zeros_, std::max(h_, gates_));
  }

  Size Time(Size step) const { return loop_.reverse ? loop_.steps - 1 - step : step; }

  // Returns the [batch][size] rows of a sequence at one step.
  template <typename T>
  Rows<T> At(T* sequence, Size size, Size step) const {
    const Size t = Time(step);
    if (loop_.time_major) return {sequence + t * loop_.batch * size, size};
    return {sequence + t * size, loop_.steps * size};
  }

  // Returns a state as it was when `step` began.
  In Before(const float* sequence, const float* initial, Size size, Size step) const {
    return step == 0 ? In{initial, size} : At(sequence, size, step - 1);
  }

  bool Padded(Size step, Size row) const {
    return loop_.padding && *At(loop_.padding, 1, step)[row];
  }

  bool Reset(Size step, Size row) const {
    return loop_.reset && *At(loop_.reset, 1, step)[row] && !Padded(step, row);
  }

  // Returns a row of a state, as `step` reads it.
  const float* Read(In state, Size step, Size row) const {
    return Reset(step, row) ? zeros_ : state[row];
  }

  const float* Noise(Size step, Size row) const {
    return loop_.noise ? loop_.noise + (Time(step) * loop_.batch + row) * units_ : nullptr;
  }

  // `shares` are those of a state of `size` features.
  Held HeldOf(const float* shares, Size size, Size step, Size row) const {
    return {shares ? shares + (Time(step) * loop_.batch + row) * size : nullptr, loop_.zoneout};
  }

  const float* ScaleOf(Size row) const { return loop_.scale ? loop_.scale + row * h_ : nullptr; }

  // Allocates [batch][size], with rows that do not share cache sets.
  Out Buffer(Size size) const {
    const Size stride = RoundUp(size, kLine) | kLine;
    return {workspace_.Allocate<float>(loop_.batch * stride), stride};
  }

  LoopProduct Prepare(const Matrix* matrix, bool transposed) const {
    if (!matrix || !loop_.steps || !loop_.batch) return {};
    const Usage usage{transposed, parts_.most_rows(), loop_.steps * parts_.count()};
    if (matrix == &loop_.recurrent && loop_.gate_scales) {
      return {workspace_, parts_,
              std::make_unique<GatewiseProduct>(workspace_, *matrix, usage, loop_.gate_scales)};
    }
    return {workspace_, parts_, PrepareProduct(workspace_, *matrix, usage)};
  }

  // Calls f(row, begin, end, band) over a part of [batch][size]. A thread gets the units whose
  // products it made.
  template <typename F>
  void ForRows(const Part& part, Size size, const F& f) const {
    const Spans spans{CeilDiv(size, kLine), part.team.size()};
    part.team.For(spans.count * part.bands, [&](Size task, int) {
      const Size span = task / part.bands, band = part.first_band + task % part.bands;
      const Size begin = spans.begin(span) * kLine;
      const Size end = std::min(size, spans.begin(span + 1) * kLine);
      for (Size row = bands_.begin(band); begin < end && row < bands_.begin(band + 1); ++row) {
        f(row, begin, end, band);
      }
    });
  }

  // Calls f(row, gate, band) for each whole gate of each row of a part.
  template <typename F>
  void ForGates(const Part& part, const F& f) const {
    part.team.For(part.bands, [&](Size task, int) {
      const Size band = part.first_band + task;
      for (Size row = bands_.begin(band); row < bands_.begin(band + 1); ++row) {
        for (Size gate = 0; gate < loop_.gates(); ++gate) f(row, gate, band);
      }
    });
  }

  // to = from, times the scale if there is one.
  void Scale(Size row, const float* from, Size begin, Size end, float* to) const {
    if (!loop_.scale) return Copy(from + begin, end - begin, to + begin);
    for (Size u = begin; u < end; ++u) to[u] = from[u] * loop_.scale[row * h_ + u];
  }

  // Zeroes the units [begin, end) of each gate in a row.
  void ZeroGates(float* row, Size begin, Size end) const {
    for (Size gate = 0; gate < gates_; gate += units_) Zero(row + gate + begin, end - begin);
  }

  Workspace& workspace_;
  const Loop& loop_;
  const Size h_, units_, gates_, c_;  // The sizes of h, m, the pre-activations and c.
  const Size kept_;                   // The size of a row of `cells`.
  const Parts parts_;
  const Spans bands_;
  const Half* const halves_;
  float* const zeros_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
