// The forward loop agrees with its twin, and the backward loop with the twin's finite differences.
#include <memory>
#include <numeric>

#include "loop_twin.h"
#include "matrices.h"

using namespace compressproj;
using namespace compressproj::testing;

namespace {

// All values here are near 1, and pass through a few hundred roundings.
constexpr double kTolerance = 300 * kEpsilon;
constexpr Size kUnits = 21, kSteps = 3;

// Both kinds of scale turn on the padding, the resets, the noise and a projection. The last two
// add zoneout and an LSTM's layer normalisation: to none of those options, or to all.
enum class Extras { kNone, kSharedScale, kGateScales, kZoneoutRate, kZoneoutMasks };

Doubles Widened(const Floats& values) { return {values.begin(), values.end()}; }

std::unique_ptr<bool[]> Flags(Size count) {
  auto flags = std::make_unique<bool[]>(count);
  for (Size i = 0; i < count; ++i) flags[i] = Uniform() < 0.25;
  return flags;
}

// A loop with random tensors. Its constructor runs it in both directions.
class Trial {
 public:
  Trial(const Engine& engine, CellKind cell, Activation activation, Kind kind, Extras extras,
        Size batch, int seats)
      : loop_(Describe(cell, activation, extras, batch)),
        projected_(loop_.lstm() && HasOptions(extras)),
        size_(projected_ ? 10 : kUnits),
        width_(loop_.gates() * kUnits),
        rows_(kSteps * batch),
        recurrent_(LayoutOf(kind, size_, width_, loop_.gates()), 0.5, 0.4),
        projection_(LayoutOf(kind, kUnits, size_, 1), 0.5, 0.4) {
    loop_.recurrent = recurrent_.matrix();
    if (projected_) loop_.projection = &projection_matrix_;
    bias_ = Random(loop_.biases());
    loop_.bias = bias_.data(), loop_.h0 = h0_.data(), loop_.c0 = c0_.data();
    if (extras >= Extras::kZoneoutRate) loop_.zoneout = 0.3f, loop_.epsilon = 1e-5f;
    if (extras >= Extras::kZoneoutRate && loop_.lstm()) loop_.gain = gain_.data();
    if (extras == Extras::kZoneoutMasks)
      loop_.held_h = held_h_.data(), loop_.held_c = held_c_.data();
    if (HasOptions(extras)) {
      loop_.padding = padding_.get(), loop_.reset = reset_.get(), loop_.noise = noise_.data();
      (extras == Extras::kGateScales ? loop_.gate_scales : loop_.scale) = scales_.data();
    }
    Resources resources(seats);
    engine.forward(resources.workspace, loop_,
                   {inputs_.data(), outputs_.data(), h_.data(), c_.data(), activations_.data(),
                    cells_.data(), hidden_.data(), standard_.data(), gate_norms_.data()});
    dbias_ = Unwritten(loop_.biases());
    engine.backward(resources.workspace, loop_,
                    {activations_.data(), outputs_.data(), cells_.data(), doutputs_.data(),
                     dh_.data(), dc_.data(), dinputs_.data(), dbias_.data(), dh0_.data(),
                     dc0_.data(), previous_.data(), dproduct_.data(), standard_.data(),
                     gate_norms_.data(), dgain_.data(), drecurrent_.data()});
  }

  void CheckAgainstTwin() const {
    LoopTwin twin(loop_);
    twin.inputs = Widened(inputs_), twin.bias = Widened(bias_);
    twin.h0 = Widened(h0_), twin.c0 = Widened(c0_), twin.gain = Widened(gain_);
    twin.recurrent = recurrent_.full, twin.projection = projection_.full;
    const LoopTwin::Result expected = twin.Run();
    CheckAll(outputs_, expected.outputs, "the outputs are right");
    CheckAll(h_, expected.h, "the final h is right");
    CheckAll(c_, expected.c, "the final c is right");

    CheckGradient(twin, twin.inputs, Widened(dinputs_), "dinputs is right");
    CheckGradient(twin, twin.bias, Widened(dbias_), "dbias is right");
    CheckGradient(twin, twin.h0, Widened(dh0_), "dh0 is right");
    CheckGradient(twin, twin.c0, Widened(dc0_), "dc0 is right");
    CheckGradient(twin, twin.recurrent, RecurrentGradient(), "the recurrent gradient is right");
    if (loop_.gain) CheckGradient(twin, twin.gain, Widened(dgain_), "dgain is right");
    if (!projected_) return;
    Doubles dprojection(kUnits * size_);
    for (Size r = 0; r < rows_; ++r) {
      for (Size k = 0; k < kUnits * size_; ++k) {
        dprojection[k] += hidden_[r * kUnits + k / size_] * dproduct_[r * size_ + k % size_];
      }
    }
    CheckGradient(twin, twin.projection, dprojection, "the projection's gradient is right");
  }

 private:
  static bool HasOptions(Extras extras) {
    return extras != Extras::kNone && extras != Extras::kZoneoutRate;
  }

  static Loop Describe(CellKind cell, Activation activation, Extras extras, Size batch) {
    Loop loop{};
    loop.cell = cell, loop.activation = activation;
    loop.reverse = extras == Extras::kSharedScale, loop.time_major = extras != Extras::kGateScales;
    loop.cap = extras == Extras::kNone ? 0 : 0.6;
    loop.steps = kSteps, loop.batch = batch;
    return loop;
  }

  static Layout LayoutOf(Kind kind, Size inputs, Size outputs, Size groups) {
    return {kind,
            inputs,
            outputs,
            groups,
            1,
            kind == Kind::kSparse ? 2 : 1,
            kind == Kind::kSparse ? 4 : 1};
  }

  static void CheckAll(const Floats& got, const Doubles& expected, const char* what) {
    for (std::size_t i = 0; i < got.size(); ++i)
      CheckNear(got[i], expected.at(i), kTolerance, what);
  }

  // This is the loss whose gradients the backward loop was handed.
  double Loss(const LoopTwin& twin) const {
    const auto [outputs, h, c] = twin.Run();
    return Dot(outputs, Widened(doutputs_)) + Dot(h, Widened(dh_)) + Dot(c, Widened(dc_));
  }

  static double Dot(const Doubles& a, const Doubles& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  // One step in a random direction tests all of a gradient at once. Its roundings add up at random.
  void CheckGradient(const LoopTwin& twin, Doubles& tensor, const Doubles& gradient,
                     const char* what) const {
    constexpr double kStep = 1e-7;
    const Doubles start = tensor, direction = Widened(Random(tensor.size()));
    const auto loss_at = [&](double step) {
      for (std::size_t i = 0; i < start.size(); ++i) tensor[i] = start[i] + step * direction[i];
      return Loss(twin);
    };
    const double slope = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
    tensor = start;
    CheckNear(Dot(gradient, direction), slope,
              kTolerance * (1 + std::sqrt(Dot(gradient, gradient))), what);
  }

  // The engine leaves this sum to its caller.
  Doubles RecurrentGradient() const {
    Doubles gradient(size_ * width_);
    for (Size r = 0; r < rows_; ++r) {
      const Size row = loop_.time_major ? r % loop_.batch : r / kSteps;
      for (Size i = 0; i < size_; ++i) {
        for (Size j = 0; j < width_; ++j) {
          const double dz = (loop_.gain ? drecurrent_ : dinputs_)[r * width_ + j],
                       first = loop_.gru() ? dproduct_[r * width_ + j] : dz;
          double term = previous_[r * size_ + i] * first;
          if (loop_.cell == CellKind::kResetFirstGru) term += cells_[r * size_ + i] * (dz - first);
          if (loop_.gate_scales) term *= scales_[(j / kUnits * loop_.batch + row) * size_ + i];
          gradient[i * width_ + j] += term;
        }
      }
    }
    return gradient;
  }

  Loop loop_;
  const bool projected_;
  const Size size_, width_, rows_;  // The features of h and of z, and the rows of a sequence.
  const Size h_count_ = loop_.batch * size_, c_count_ = loop_.lstm() ? loop_.batch * kUnits : 0;
  const RandomMatrix recurrent_, projection_;
  const Matrix projection_matrix_ = projection_.matrix();
  const std::unique_ptr<bool[]> padding_ = Flags(rows_), reset_ = Flags(rows_);
  const Floats inputs_ = Random(rows_ * width_), h0_ = Random(h_count_), c0_ = Random(c_count_);
  const Floats scales_ = Random(loop_.gates() * h_count_), noise_ = Random(rows_ * kUnits);
  const Floats doutputs_ = Random(rows_ * size_), dh_ = Random(h_count_), dc_ = Random(c_count_);
  const Floats gain_ = Random(width_), held_h_ = Random(rows_ * size_),
               held_c_ = Random(rows_ * kUnits);
  Floats bias_, dbias_, dgain_ = Unwritten(width_), gate_norms_ = Unwritten(rows_ * loop_.gates());
  Floats outputs_ = Unwritten(rows_ * size_), previous_ = outputs_;
  Floats h_ = Unwritten(h_count_), dh0_ = h_, c_ = Unwritten(c_count_), dc0_ = c_;
  Floats activations_ = Unwritten(rows_ * width_), dinputs_ = activations_,
         dproduct_ = activations_, standard_ = activations_, drecurrent_ = activations_;
  Floats cells_ = Unwritten(rows_ * kUnits), hidden_ = cells_;
};

}  // namespace

int main() {
  ForEachEngine([](const Engine& engine) {
    for (int cell = 0; cell < 5; ++cell) {
      int number = 0;  // The activation and the batch go round at other paces than the loops.
      for (const Kind kind : {Kind::kDiagonal, Kind::kSparse, Kind::kMasked}) {
        for (const Extras extras : {Extras::kNone, Extras::kSharedScale, Extras::kGateScales,
                                    Extras::kZoneoutRate, Extras::kZoneoutMasks}) {
          for (const int seats : {1, 2, 3}) {
            case_in_use = "cell " + std::to_string(cell) + ", case " + std::to_string(++number);
            // Two seats get enough rows for each to take a part of its own.
            const Size batch = seats == 2 ? 19 : number % 5 == 0 ? 1 : 9;
            Trial(engine, static_cast<CellKind>(cell), static_cast<Activation>(number % 4), kind,
                  extras, batch, seats)
                .CheckAgainstTwin();
          }
        }
      }
    }
  });
}
