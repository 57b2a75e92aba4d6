// The backward loop over time. It leaves the matrices' gradients to its caller, who can then sum
// over all the steps in one product.
#pragma once

#include "engine/stepper.h"

namespace compressproj::COMPRESSPROJ_ISA {

class Backward : Stepper {
 public:
  Backward(Workspace& workspace, const Loop& loop, const LoopBackward& io)
      : Stepper(workspace, loop), io_(io) {}

  void Run() {
    Copy(io_.dh, loop_.batch * h_, io_.dh0);
    Copy(io_.dc, loop_.batch * c_, io_.dc0);
    parts_.For([&](const Part& part) {
      for (Size step = loop_.steps - 1; recurrent_ && step >= 0; --step) Step(part, step);
    });
    for (Size row = 0; row < loop_.batch; ++row) Receive(0, row, 0, h_);
    AddBands(dbias_, io_.dbias);
    AddBands(dgain_, io_.dgain);
  }

 private:
  // Each band has a sum of its own. They are added in a fixed order at the end.
  Out SumsOfBands(Size size) const {
    const Out sums{workspace_.Allocate<float>(bands_.count * size), size};
    Zero(sums.data, bands_.count * size);
    return sums;
  }

  void AddBands(In sums, float* total) const {
    Zero(total, sums.stride);
    for (Size band = 0; band < bands_.count; ++band) Add(sums[band], 0, sums.stride, total);
  }

  // Makes dh_ the gradient of the h that `step` began with. A padded step passes it through.
  void Receive(Size step, Size row, Size begin, Size end) const {
    if (step == loop_.steps || Padded(step, row)) return;
    float *dh = dh_[row], *sent = sent_[row];
    if (Reset(step, row)) return Zero(dh + begin, end - begin);
    if (loop_.gru()) {  // It has left in dh what went round the product.
      const float* scale = ScaleOf(row);
      ForVectors(begin, end,
                 [&](Size u, auto n) { Add(dh + u, Scaled(Load(sent + u, n), scale, u, n), n); });
    } else {
      Scale(row, sent, begin, end, dh);
    }
    if (dheld_h_.data) Add(dheld_h_[row], begin, end, dh);
  }

  // Makes dh_ the gradient of the h that `step` gave, and notes the h that it multiplied.
  void Begin(Size step, Size row, Size begin, Size end) const {
    Receive(step + 1, row, begin, end);
    Add(At(io_.doutputs, h_, step)[row], begin, end, dh_[row]);
    if (dheld_h_.data && !Padded(step, row)) {
      ZoneOutGradient(HeldOf(loop_.held_h, h_, step, row), begin, end, dh_[row], dheld_h_[row]);
    }
    const In h0 = Before(io_.outputs, loop_.h0, h_, step);
    Scale(row, Read(h0, step, row), begin, end, At(io_.previous, h_, step)[row]);
  }

  void Step(const Part& part, Size step) {
    if (projection_) {
      const Out dprojected = At(io_.dproduct, h_, step);
      ForRows(part, h_, [&](Size r, Size begin, Size end, Size) {
        Begin(step, r, begin, end);
        if (Padded(step, r)) return Zero(dprojected[r] + begin, end - begin);
        Copy(dh_[r] + begin, end - begin, dprojected[r] + begin);
      });
      projection_.Run(part, dprojected, dm_);
    }
    const In activations = At(io_.activations, gates_, step);
    const In c = At(io_.cells, kept_, step);
    const In before =
        c_ ? Before(io_.cells, loop_.c0, c_, step) : Before(io_.outputs, loop_.h0, h_, step);
    const Out dz = At(io_.dinputs, gates_, step), dc{io_.dc0, c_};
    const Out dproduct = loop_.gru() ? At(io_.dproduct, gates_, step) : dz;
    const int last = halves_[1].step ? 1 : 0;
    for (int half = last; half >= 0; --half) {
      ForRows(part, units_, [&](Size r, Size begin, Size end, Size band) {
        if (!projection_ && half == last) Begin(step, r, begin, end);
        if (Padded(step, r)) {
          ZeroGates(dz[r], begin, end);
          return ZeroGates(dproduct[r], begin, end);
        }
        const GradientRow row{activations[r], c[r],        Read(before, step, r),
                              Noise(step, r), ScaleOf(r),  sent_[r],
                              dm_[r],         dc[r],       dz[r],
                              dproduct[r],    dbias_[band]};
        if (dheld_c_.data) {
          ZoneOutGradient(HeldOf(loop_.held_c, c_, step, r), begin, end, dc[r], dheld_c_[r]);
        }
        halves_[half].gradient(loop_, row, begin, end);
        if (dheld_c_.data) Add(dheld_c_[r], begin, end, dc[r]);
        if (c_ && Reset(step, r)) Zero(dc[r] + begin, end - begin);
      });
      recurrent_.Run(part, loop_.gain ? BeforeNormalizing(part, step, dz) : dproduct, sent_);
    }
  }

  // Returns the gradient of the recurrent product, from that of its normalised form.
  Out BeforeNormalizing(const Part& part, Size step, In dz) const {
    const In standard = At(io_.standard, gates_, step);
    const In scales = At(io_.scales, loop_.gates(), step);
    const Out drecurrent = At(io_.drecurrent, gates_, step);
    ForGates(part, [&](Size r, Size gate, Size band) {
      const Size first = gate * units_;
      NormalizeGradient(dz[r] + first, loop_.gain + first, standard[r] + first, scales[r][gate],
                        units_, drecurrent[r] + first, dgain_[band] + first);
    });
    return drecurrent;
  }

  const LoopBackward& io_;
  LoopProduct recurrent_ = Prepare(&loop_.recurrent, true);
  LoopProduct projection_ = Prepare(loop_.projection, true);
  const Out dh_{io_.dh0, h_}, sent_ = Buffer(h_), dm_ = projection_ ? Buffer(units_) : dh_;
  const Out dbias_ = SumsOfBands(loop_.biases()), dgain_ = SumsOfBands(loop_.gain ? gates_ : 0);
  // Under zoneout, these gradients go round a step.
  const Out dheld_h_ = loop_.zoneout > 0 ? Buffer(h_) : Out{};
  const Out dheld_c_ = loop_.zoneout > 0 && c_ ? Buffer(c_) : Out{};
};

}  // namespace compressproj::COMPRESSPROJ_ISA
