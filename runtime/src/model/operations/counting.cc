// Operations that count the steps of a sequence, or add them up as they come.
#include <algorithm>
#include <cmath>

#include "model/loader.h"
#include "model/position.h"

namespace compressproj {
namespace {

// The number of each step, or its products with some rates as angles. Those are exact to a float
// for billions of steps, since the whole turns are dropped in double precision.
class Positions final : public Operation {
 public:
  explicit Positions(Loader& loader) {
    loader.OnlySequence();
    const StoredFloats rates = loader.reader.Floats();
    rates_ = rates.count ? loader.Keep(rates) : nullptr;
    results = {{std::max<Size>(rates.count, 1), true}};
    state_size = kPositionFloats;
  }

  void Run(const Call& call) const override {
    constexpr double kTurn = 6.283185307179586477;
    const Value& y = Result(call);
    for (Size b = 0; b < call.batch; ++b) {
      const Size start = ReadPosition(call.state[b]);
      for (Size step = 0; step < y.steps; ++step) {
        float* const row = y.Row(b, step);
        row[0] = start + step;
        for (Size i = 0; rates_ && i < y.width; ++i) {
          const double angle = double(start + step) * rates_[i];
          row[i] = angle - kTurn * std::nearbyint(angle * (1 / kTurn));
        }
      }
      WritePosition(start + y.steps, call.state[b]);
    }
  }

 private:
  const float* rates_;
};

// It carries the sums so far, and then their remainders, as Kernels::accumulate keeps them.
class Cumsum final : public Operation {
 public:
  explicit Cumsum(Loader& loader) {
    results = {loader.OnlySequence()};
    state_size = 2 * results[0].width;
  }

  void Run(const Call& call) const override {
    const Value &x = Input(call), &y = Result(call);
    for (Size b = 0; b < call.batch; ++b) {
      for (Size step = 0; step < x.steps; ++step) {
        call.kernels.accumulate(x.Row(b, step), call.state[b], call.state[b] + x.width, x.width);
        std::copy_n(call.state[b], x.width, y.Row(b, step));
      }
    }
  }
};

}  // namespace

std::unique_ptr<Operation> LoadPositions(Loader& from) { return std::make_unique<Positions>(from); }
std::unique_ptr<Operation> LoadCumsum(Loader& from) { return std::make_unique<Cumsum>(from); }

}  // namespace compressproj
