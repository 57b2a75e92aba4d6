// The forward and backward loops over time.
#pragma once

#include "gatewise.h"
#include "gru.h"
#include "lstm.h"
#include "products.h"

namespace compressproj::COMPRESSPROJ_ISA {

// A step is one or two halves. Each is a product with the recurrent matrix, and then these.
struct Half {
  void (*step)(const Loop&, StepRow, Size, Size);
  void (*gradient)(const Loop&, GradientRow, Size, Size);
};

constexpr Half kHalves[][2] = {
    // by CellKind
    {{ElmanStep, ElmanGradient}},
    {{LstmStep<false>, LstmGradient<false>}},
    {{LstmStep<true>, LstmGradient<true>}},
    {{GruStep, GruGradient}},
    {{GruGates, GruGatesGradient}, {GruCandidate, GruCandidateGradient}},
};

// What both directions share. Steps count in the order in which the forward loop takes them.
class Stepper {
 protected:
  Stepper(Workspace& workspace, const Loop& loop)
      : workspace_(workspace),
        loop_(loop),
        h_(loop.recurrent.inputs),
        units_(loop.recurrent.units()),
        gates_(loop.recurrent.outputs),
        c_(loop.lstm() ? units_ : 0),
        kept_(loop.cell == CellKind::kElman ? 0 : units_),
        bands_(Runs::OfAtMost(loop.batch, std::max<Size>(4, CeilDiv(loop.batch, 16)))),
        halves_(kHalves[static_cast<int>(loop.cell)]),
        zeros_(workspace.Allocate<float>(std::max(h_, units_))) {
    Zero(zeros_, std::max(h_, units_));
  }

  Size Time(Size step) const { return loop_.reverse ? loop_.steps - 1 - step : step; }

  // The [batch][size] rows of a sequence at one step.
  template <typename T>
  Rows<T> At(T* sequence, Size size, Size step) const {
    const Size t = Time(step);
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

  bool Reset(Size step, Size row) const {
    return loop_.reset && *At(loop_.reset, 1, step)[row] && !Padded(step, row);
  }

  // A row of a state, as `step` reads it.
  const float* Read(In state, Size step, Size row) const {
    return Reset(step, row) ? zeros_ : state[row];
  }

  const float* Noise(Size step, Size row) const {
    return loop_.noise ? loop_.noise + (Time(step) * loop_.batch + row) * units_ : nullptr;
  }

  const float* ScaleOf(Size row) const { return loop_.scale ? loop_.scale + row * h_ : nullptr; }

  // [batch][size], with rows that do not share cache sets.
  Out Scratch(Size size) const {
    const Size stride = RoundUp(size, kLine) | kLine;
    return {workspace_.Allocate<float>(loop_.batch * stride), stride};
  }

  std::unique_ptr<Product> Prepare(const Matrix* matrix, bool transposed) const {
    if (!matrix || !loop_.steps || !loop_.batch) return nullptr;
    if (matrix == &loop_.recurrent && loop_.gate_scales) {
      return std::make_unique<GatewiseProduct>(workspace_, *matrix, transposed, loop_.batch,
                                               loop_.steps, loop_.gate_scales);
    }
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

  // The units [begin, end) of each gate in a row.
  void ZeroGates(float* row, Size begin, Size end) const {
    for (Size gate = 0; gate < gates_; gate += units_) Zero(row + gate + begin, end - begin);
  }

  Workspace& workspace_;
  const Loop& loop_;
  const Size h_, units_, gates_, c_;  // the sizes of h, m, the pre-activations and c
  const Size kept_;                   // and of a row of `cells`
  const Runs bands_;                  // of the batch
  const Half* const halves_;
  float* const zeros_;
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
    const In before = c_ ? Before(io_.cells, loop_.c0, c_, step) : h0;
    const In inputs = At(io_.inputs, gates_, step);
    const Out h = At(io_.outputs, h_, step), c = At(io_.cells, kept_, step);
    const Out m = projection_ ? At(io_.hidden, units_, step) : h;
    const Out activations = At(io_.activations, gates_, step);
    if (scaled_.data) {
      ForRows(h_, [&](Size r, Size begin, Size end, Size) {
        Scale(r, Read(h0, step, r), begin, end, scaled_[r]);
      });
    }
    for (int half = 0; half < 2 && halves_[half].step; ++half) {
      recurrent_->Run(half ? In(c) : scaled_.data ? In(scaled_) : h0, z_);
      ForRows(units_, [&](Size r, Size begin, Size end, Size) {
        if (!Padded(step, r)) {
          const StepRow row{inputs[r],      z_[r],      Read(before, step, r),
                            Noise(step, r), ScaleOf(r), activations[r],
                            c[r],           m[r]};
          return halves_[half].step(loop_, row, begin, end);
        }
        Zero(m[r] + begin, end - begin);
        ZeroGates(activations[r], begin, end);
        if (kept_) Copy((c_ ? before[r] : zeros_) + begin, end - begin, c[r] + begin);
      });
    }
    if (projection_) projection_->Run(m, h);
    for (Size r = 0; r < loop_.batch; ++r) {
      if (Padded(step, r)) Copy(h0[r], h_, h[r]);
    }
  }

  const LoopForward& io_;
  const std::unique_ptr<Product> recurrent_ = Prepare(&loop_.recurrent, false);
  const std::unique_ptr<Product> projection_ = Prepare(loop_.projection, false);
  const Out z_ = Scratch(gates_), scaled_ = loop_.scale || loop_.reset ? Scratch(h_) : Out{};
};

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
      projection_->Run(dprojected, dm_);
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
      recurrent_->Run(dproduct, sent_);
    }
  }

  const LoopBackward& io_;
  const std::unique_ptr<Product> recurrent_ = Prepare(&loop_.recurrent, true);
  const std::unique_ptr<Product> projection_ = Prepare(loop_.projection, true);
  const Out dh_{io_.dh0, h_}, sent_ = Scratch(h_), dm_ = projection_ ? Scratch(units_) : dh_;
  // One sum for each band of rows, added in a fixed order at the end.
  const Out dbias_{workspace_.Allocate<float>(bands_.count * loop_.biases()), loop_.biases()};
};

}  // namespace compressproj::COMPRESSPROJ_ISA
