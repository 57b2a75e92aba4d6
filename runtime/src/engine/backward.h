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
    Zero(dbias_.data, bands_.count * dbias_.stride);
    for (Size step = loop_.steps - 1; recurrent_ && step >= 0; --step) Step(step);
    for (Size row = 0; row < loop_.batch; ++row) Receive(0, row, 0, h_);
    Zero(io_.dbias, dbias_.stride);
    for (Size band = 0; band < bands_.count; ++band) {
      for (Size j = 0; j < dbias_.stride; ++j) io_.dbias[j] += dbias_[band][j];
    }
  }

 private:
  // Makes dh_ the gradient of the h that `step` began with. A padded step passes it through.
  void Receive(Size step, Size row, Size begin, Size end) const {
    if (step == loop_.steps || Padded(step, row)) return;
    float *dh = dh_[row], *sent = sent_[row];
    if (Reset(step, row)) return Zero(dh + begin, end - begin);
    if (!loop_.gru()) return Scale(row, sent, begin, end, dh);
    const float* scale = ScaleOf(row);  // A GRU has left in dh what went round the product.
    ForVectors(begin, end,
               [&](Size u, auto n) { Add(dh + u, Scaled(Load(sent + u, n), scale, u, n), n); });
  }

  // Makes dh_ the gradient of the h that `step` gave, and notes the h that it multiplied.
  void Begin(Size step, Size row, Size begin, Size end) const {
    Receive(step + 1, row, begin, end);
    const float* arriving = At(io_.doutputs, h_, step)[row];
    float* dh = dh_[row];
    for (Size u = begin; u < end; ++u) dh[u] += arriving[u];
    const In h0 = Before(io_.outputs, loop_.h0, h_, step);
    Scale(row, Read(h0, step, row), begin, end, At(io_.previous, h_, step)[row]);
  }

  void Step(Size step) {
    if (projection_) {
      const Out dprojected = At(io_.dproduct, h_, step);
      ForRows(h_, [&](Size r, Size begin, Size end, Size) {
        Begin(step, r, begin, end);
        if (Padded(step, r)) return Zero(dprojected[r] + begin, end - begin);
        Copy(dh_[r] + begin, end - begin, dprojected[r] + begin);
      });
      projection_.Run(dprojected, dm_);
    }
    const In activations = At(io_.activations, gates_, step), h = At(io_.outputs, h_, step);
    const In c = At(io_.cells, kept_, step);
    const In before =
        c_ ? Before(io_.cells, loop_.c0, c_, step) : Before(io_.outputs, loop_.h0, h_, step);
    const Out dz = At(io_.dinputs, gates_, step), dc{io_.dc0, c_};
    const Out dproduct = loop_.gru() ? At(io_.dproduct, gates_, step) : dz;
    const int last = halves_[1].step ? 1 : 0;
    for (int half = last; half >= 0; --half) {
      ForRows(units_, [&](Size r, Size begin, Size end, Size band) {
        if (!projection_ && half == last) Begin(step, r, begin, end);
        if (Padded(step, r)) {
          ZeroGates(dz[r], begin, end);
          return ZeroGates(dproduct[r], begin, end);
        }
        const GradientRow row{activations[r], h[r],       c[r],        Read(before, step, r),
                              Noise(step, r), ScaleOf(r), sent_[r],    dm_[r],
                              dc[r],          dz[r],      dproduct[r], dbias_[band]};
        halves_[half].gradient(loop_, row, begin, end);
        if (c_ && Reset(step, r)) Zero(dc[r] + begin, end - begin);
      });
      recurrent_.Run(dproduct, sent_);
    }
  }

  const LoopBackward& io_;
  LoopProduct recurrent_ = Prepare(&loop_.recurrent, true);
  LoopProduct projection_ = Prepare(loop_.projection, true);
  const Out dh_{io_.dh0, h_}, sent_ = Buffer(h_), dm_ = projection_ ? Buffer(units_) : dh_;
  // Each band has a sum of its own. They are added in a fixed order at the end.
  const Out dbias_{workspace_.Allocate<float>(bands_.count * loop_.biases()), loop_.biases()};
};

}  // namespace compressproj::COMPRESSPROJ_ISA
