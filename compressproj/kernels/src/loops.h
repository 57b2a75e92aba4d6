// The forward and backward loops over time.
#pragma once

#include "cells.h"
#include "products.h"

namespace compressproj::COMPRESSPROJ_ISA {

// What both directions share. Steps count in the order in which the forward loop takes them.
class Stepper {
 protected:
  Stepper(Workspace& workspace, const Loop& loop)
      : workspace_(workspace),
        loop_(loop),
        h_(loop.recurrent.inputs),
        units_(loop.recurrent.units()),
        gates_(loop.recurrent.outputs),
        c_(loop.cell == CellKind::kLstm ? units_ : 0),
        bands_(Runs::OfAtMost(loop.batch, std::max<Size>(4, CeilDiv(loop.batch, 16)))) {}

  // The [batch][size] rows of a sequence at one step.
  template <typename T>
  Rows<T> At(T* sequence, Size size, Size step) const {
    const Size t = loop_.reverse ? loop_.steps - 1 - step : step;
    if (loop_.time_major) return {sequence + t * loop_.batch * size, size};
    return {sequence + t * size, loop_.steps * size};
  }

  // A state as it was when `step` began.
  In Before(const float* sequence, const float* initial, Size size, Size step) const {
    return step == 0 ? In{initial, size} : At(sequence, size, step - 1);
  }

  bool Padded(Size step, Size row) const {
    return loop_.padding && *At(loop_.padding, 1, step)[row];
  }

  // [batch][size], with rows that do not share cache sets.
  Out Scratch(Size size) const {
    const Size stride = RoundUp(size, kLine) | kLine;
    return {workspace_.Allocate<float>(loop_.batch * stride), stride};
  }

  std::unique_ptr<Product> Prepare(const Matrix* matrix, bool transposed) const {
    if (!matrix || !loop_.steps || !loop_.batch) return nullptr;
    return MakeProduct(workspace_, *matrix, transposed, loop_.batch, loop_.steps);
  }

  // f(row, begin, end, band) over [batch][size]. A thread gets the units whose products it made.
  template <typename F>
  void ForRows(Size size, const F& f) const {
    const Runs shares{CeilDiv(size, kLine), workspace_.team.size()};
    workspace_.team.For(shares.count * bands_.count, [&](Size task, int) {
      const Size share = task / bands_.count, band = task % bands_.count;
      const Size begin = shares.begin(share) * kLine;
      const Size end = std::min(size, shares.begin(share + 1) * kLine);
      for (Size row = bands_.begin(band); begin < end && row < bands_.begin(band + 1); ++row) {
        f(row, begin, end, band);
      }
    });
  }

  // to = from, times the scale if there is one.
  void Scale(Size row, const float* from, Size begin, Size end, float* to) const {
    if (!loop_.scale) return Copy(from + begin, end - begin, to + begin);
    for (Size u = begin; u < end; ++u) to[u] = from[u] * loop_.scale[row * h_ + u];
  }

  Workspace& workspace_;
  const Loop& loop_;
  const Size h_, units_, gates_, c_;  // the sizes of h, m, the pre-activations and c
  const Runs bands_;                  // of the batch
};

class Forward : Stepper {
 public:
  Forward(Workspace& workspace, const Loop& loop, const LoopForward& io)
      : Stepper(workspace, loop), io_(io) {}

  void Run() {
    for (Size step = 0; recurrent_ && step < loop_.steps; ++step) Step(step);
    for (Size row = 0; row < loop_.batch; ++row) {
      Copy(Before(io_.outputs, loop_.h0, h_, loop_.steps)[row], h_, io_.h + row * h_);
      Copy(Before(io_.cells, loop_.c0, c_, loop_.steps)[row], c_, io_.c + row * c_);
    }
  }

 private:
  void Step(Size step) {
    const In h0 = Before(io_.outputs, loop_.h0, h_, step);
    const In c0 = Before(io_.cells, loop_.c0, c_, step), inputs = At(io_.inputs, gates_, step);
    const Out h = At(io_.outputs, h_, step), c = At(io_.cells, c_, step);
    const Out m = projection_ ? At(io_.hidden, units_, step) : h;
    const Out activations = At(io_.activations, gates_, step);
    if (loop_.scale) {
      ForRows(h_,
              [&](Size r, Size begin, Size end, Size) { Scale(r, h0[r], begin, end, scaled_[r]); });
    }
    recurrent_->Run(loop_.scale ? In(scaled_) : h0, z_);
    const auto cell = loop_.cell == CellKind::kLstm ? LstmStep : ElmanStep;
    ForRows(units_, [&](Size r, Size begin, Size end, Size) {
      if (!Padded(step, r)) {
        return cell(loop_, {inputs[r], z_[r], c0[r], activations[r], c[r], m[r]}, begin, end);
      }
      Zero(m[r] + begin, end - begin);
      if (c_) Copy(c0[r] + begin, end - begin, c[r] + begin);
    });
    if (projection_) projection_->Run(m, h);
    for (Size r = 0; r < loop_.batch; ++r) {
      if (Padded(step, r)) Copy(h0[r], h_, h[r]);
    }
  }

  const LoopForward& io_;
  const std::unique_ptr<Product> recurrent_ = Prepare(&loop_.recurrent, false);
  const std::unique_ptr<Product> projection_ = Prepare(loop_.projection, false);
  const Out z_ = Scratch(gates_), scaled_ = loop_.scale ? Scratch(h_) : Out{};
};

class Backward : Stepper {
 public:
  Backward(Workspace& workspace, const Loop& loop, const LoopBackward& io)
      : Stepper(workspace, loop), io_(io) {}

  void Run() {
    Copy(io_.dh, loop_.batch * h_, io_.dh0);
    Copy(io_.dc, loop_.batch * c_, io_.dc0);
    Zero(dbias_.data, bands_.count * gates_);
    for (Size step = loop_.steps - 1; recurrent_ && step >= 0; --step) Step(step);
    for (Size row = 0; row < loop_.batch; ++row) Receive(0, row, 0, h_);
    Zero(io_.dbias, gates_);
    for (Size band = 0; band < bands_.count; ++band) {
      for (Size j = 0; j < gates_; ++j) io_.dbias[j] += dbias_[band][j];
    }
  }

 private:
  // Makes dh_ the gradient of the h that `step` began with. A padded step passes it through.
  void Receive(Size step, Size row, Size begin, Size end) const {
    if (step < loop_.steps && !Padded(step, row)) Scale(row, sent_[row], begin, end, dh_[row]);
  }

  // Makes dh_ the gradient of the h that `step` gave, and notes the h that it multiplied.
  void Begin(Size step, Size row, Size begin, Size end) const {
    Receive(step + 1, row, begin, end);
    const float* arriving = At(io_.doutputs, h_, step)[row];
    float* dh = dh_[row];
    for (Size u = begin; u < end; ++u) dh[u] += arriving[u];
    const In h0 = Before(io_.outputs, loop_.h0, h_, step);
    Scale(row, h0[row], begin, end, At(io_.previous, h_, step)[row]);
  }

  void Step(Size step) {
    if (projection_) {
      const Out dprojected = At(io_.dprojected, h_, step);
      ForRows(h_, [&](Size r, Size begin, Size end, Size) {
        Begin(step, r, begin, end);
        if (Padded(step, r)) return Zero(dprojected[r] + begin, end - begin);
        Copy(dh_[r] + begin, end - begin, dprojected[r] + begin);
      });
      projection_->Run(dprojected, dm_);
    }
    const In activations = At(io_.activations, gates_, step), h = At(io_.outputs, h_, step);
    const In c0 = Before(io_.cells, loop_.c0, c_, step);
    const Out dz = At(io_.dinputs, gates_, step), dc{io_.dc0, c_};
    const auto cell = loop_.cell == CellKind::kLstm ? LstmGradient : ElmanGradient;
    ForRows(units_, [&](Size r, Size begin, Size end, Size band) {
      if (!projection_) Begin(step, r, begin, end);
      if (!Padded(step, r)) {
        const GradientRow row{activations[r], h[r], c0[r], dm_[r], dc[r], dz[r], dbias_[band]};
        return cell(loop_, row, begin, end);
      }
      for (Size gate = 0; gate < gates_; gate += units_) Zero(dz[r] + gate + begin, end - begin);
    });
    recurrent_->Run(dz, sent_);
  }

  const LoopBackward& io_;
  const std::unique_ptr<Product> recurrent_ = Prepare(&loop_.recurrent, true);
  const std::unique_ptr<Product> projection_ = Prepare(loop_.projection, true);
  const Out dh_{io_.dh0, h_}, sent_ = Scratch(h_), dm_ = projection_ ? Scratch(units_) : dh_;
  // One sum for each band of rows, added in a fixed order at the end.
  const Out dbias_{workspace_.Allocate<float>(bands_.count * gates_), gates_};
};

}  // namespace compressproj::COMPRESSPROJ_ISA
