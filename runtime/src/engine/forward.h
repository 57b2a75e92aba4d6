// The forward loop over time.
#pragma once

#include "engine/stepper.h"

namespace compressproj::COMPRESSPROJ_ISA {

class Forward : Stepper {
 public:
  Forward(Workspace& workspace, const Loop& loop, const LoopForward& io)
      : Stepper(workspace, loop), io_(io) {}

  void Run() {
    parts_.For([&](const Part& part) {
      for (Size step = 0; recurrent_ && step < loop_.steps; ++step) Step(part, step);
    });
    for (Size row = 0; row < loop_.batch; ++row) {
      Copy(Before(io_.outputs, loop_.h0, h_, loop_.steps)[row], h_, io_.h + row * h_);
      Copy(Before(io_.cells, loop_.c0, c_, loop_.steps)[row], c_, io_.c + row * c_);
    }
  }

 private:
  void Step(const Part& part, Size step) {
    const In h0 = Before(io_.outputs, loop_.h0, h_, step);
    const In before = c_ ? Before(io_.cells, loop_.c0, c_, step) : h0;
    const In inputs = At(io_.inputs, gates_, step);
    const Out h = At(io_.outputs, h_, step), c = At(io_.cells, kept_, step);
    const Out m = projection_ ? At(io_.hidden, units_, step) : h;
    const Out activations = At(io_.activations, gates_, step);
    if (scaled_.data) {
      ForRows(part, h_, [&](Size r, Size begin, Size end, Size) {
        Scale(r, Read(h0, step, r), begin, end, scaled_[r]);
      });
    }
    for (int half = 0; half < 2 && halves_[half].step; ++half) {
      recurrent_.Run(part, half ? In(c) : scaled_.data ? In(scaled_) : h0, z_);
      if (loop_.gain) NormalizeProduct(part, step);
      const bool last = half == 1 || !halves_[1].step;
      ForRows(part, units_, [&](Size r, Size begin, Size end, Size) {
        if (!Padded(step, r)) {
          const StepRow row{loop_.gain && loop_.normalizes_inputs ? zeros_ : inputs[r],
                            z_[r],
                            Read(before, step, r),
                            Noise(step, r),
                            ScaleOf(r),
                            activations[r],
                            c[r],
                            m[r]};
          halves_[half].step(loop_, row, begin, end);
          if (!(loop_.zoneout > 0) || !last) return;
          if (c_) ZoneOut(HeldOf(loop_.held_c, c_, step, r), row.before, begin, end, c[r]);
          if (!projection_) ZoneOutH(step, r, begin, end);
          return;
        }
        Zero(m[r] + begin, end - begin);
        ZeroGates(activations[r], begin, end);
        if (kept_) Copy((c_ ? before[r] : zeros_) + begin, end - begin, c[r] + begin);
      });
    }
    if (projection_) projection_.Run(part, m, h);
    if (projection_ && loop_.zoneout > 0) {
      ForRows(part, h_, [&](Size r, Size begin, Size end, Size) { ZoneOutH(step, r, begin, end); });
    }
    for (Size r = part.first_row; r < part.first_row + part.rows; ++r) {
      if (Padded(step, r)) Copy(h0[r], h_, h[r]);
    }
  }

  void NormalizeProduct(const Part& part, Size step) const {
    const Out standard = At(io_.standard, gates_, step);
    const Out scales = At(io_.scales, loop_.gates(), step);
    ForGates(part, [&](Size r, Size gate, Size) {
      const Size first = gate * units_;
      if (loop_.normalizes_inputs)
        Add(At(io_.inputs, gates_, step)[r], first, first + units_, z_[r]);
      scales[r][gate] =
          Normalize(z_[r] + first, loop_.gain + first, loop_.epsilon, units_, standard[r] + first);
    });
  }

  void ZoneOutH(Size step, Size row, Size begin, Size end) const {
    const float* old = Read(Before(io_.outputs, loop_.h0, h_, step), step, row);
    ZoneOut(HeldOf(loop_.held_h, h_, step, row), old, begin, end, At(io_.outputs, h_, step)[row]);
  }

  const LoopForward& io_;
  LoopProduct recurrent_ = Prepare(&loop_.recurrent, false);
  LoopProduct projection_ = Prepare(loop_.projection, false);
  const Out z_ = Buffer(gates_), scaled_ = loop_.scale || loop_.reset ? Buffer(h_) : Out{};
};

}  // namespace compressproj::COMPRESSPROJ_ISA
