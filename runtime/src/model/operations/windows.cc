// Operations that combine several steps, and carry the earlier ones in a stream.
#include <algorithm>

#include "model/loader.h"

namespace compressproj {
namespace {

// Puts side by side the steps that a convolution or a pooling reads for one output, its *taps*.
// A causal window carries the last steps of its input, the earliest first.
class Window : public Operation {
 public:
  explicit Window(Loader& loader) {
    Reader& reader = loader.reader;
    taps_ = reader.Width("the taps of a window");
    dilation_ = reader.Width("the dilation of a window");
    stride_ = reader.Width("the stride of a window");
    same_ = reader.Flag("the flag for 'same' padding");
    before_ = reader.Number("the padding before a sequence", 0, kMostWidth);
    after_ = reader.Number("the padding after a sequence", 0, kMostWidth);
    fill_ = reader.Float();
    by_feature_ = reader.Flag("the flag for the order of a window");
    reach_ = (taps_ - 1) * dilation_;
    CheckFile(reach_ <= kMostWidth, "a window reaches too far");
    const Size width = loader.OnlySequence().width;
    results = {{taps_ * width, true}};
    rate.below = stride_;
    if (same_) before_ = after_ = 0;
    // Each `stride_` steps must give one window, which reads none of the steps after them.
    if (reach_ - stride_ < before_ && before_ + after_ <= reach_ && (same_ || fill_ == 0)) {
      state_size = before_ * width;
    } else {
      obstacle = "is not causal";
    }
  }

  Size Steps(const Value* values) const override {
    const Size steps = values[inputs[0]].steps;
    if (same_) return CeilDiv(steps, stride_);
    const Size starts = steps + before_ + after_ - reach_;
    if (starts < 0) Refuse("needs at least ", steps - starts, " steps, got ", steps);
    return CeilDiv(starts, stride_);
  }

  void Run(const Call& call) const override {
    const Value &x = Input(call), &y = Result(call);
    const Size overhang = std::max<Size>((y.steps - 1) * stride_ + reach_ + 1 - x.steps, 0);
    const Size before = same_ ? overhang / 2 : before_;
    for (Size b = 0; b < call.batch; ++b) {
      for (Size step = 0; step < y.steps; ++step) {
        MakeRow(call, b, step * stride_ - before, y.Row(b, step));
      }
      const Size fresh = std::min(state_size, x.steps * x.width);
      if (fresh == 0) continue;
      float* const history = call.state[b];
      std::copy_n(x.Row(b + 1, 0) - fresh, fresh,
                  std::copy(history + fresh, history + state_size, history));
    }
  }

 protected:
  // The result for one example's window, whose first tap is the step `start`.
  virtual void MakeRow(const Call& call, Size example, Size start, float* row) const {
    const Value& x = Input(call);
    for (Size tap = 0, count = 1; tap < taps_; tap += count) {
      const Size time = start + tap * dilation_;
      if (dilation_ == 1 && !by_feature_) {  // These taps lie side by side, and are copied as one.
        count = std::min(taps_ - tap, time < 0 ? -time : time < x.steps ? x.steps - time : taps_);
      }
      PutTaps(Step(call, example, time), x.width, tap, count, row);
    }
  }

  // A step before the first is in the history, if there is one. A step of the padding is null.
  const float* Step(const Call& call, Size example, Size time) const {
    const Value& x = Input(call);
    if (time < 0 && state_size) return call.state[example] + (before_ + time) * x.width;
    return time >= 0 && time < x.steps ? x.Row(example, time) : nullptr;
  }

  // Without `from`, the taps lie in the padding.
  void PutTaps(const float* from, Size width, Size tap, Size count, float* row) const {
    if (by_feature_) {
      for (Size i = 0; i < width; ++i) row[i * taps_ + tap] = from ? from[i] : fill_;
    } else {
      from ? std::copy_n(from, count * width, row + tap * width)
           : std::fill_n(row + tap * width, count * width, fill_);
    }
  }

  Size taps_, dilation_, stride_, before_, after_, reach_;
  float fill_;
  bool same_, by_feature_;
};

// A convolution of each feature by itself. It adds up its taps where they lie.
class Depthwise final : public Window {
 public:
  explicit Depthwise(Loader& loader)
      : Window(loader), kernel_(loader.OptionalFloats(results[0].width)) {
    CheckFile(kernel_ && fill_ == 0, "a depthwise convolution lacks weights, or has a fill");
    results = {loader.inputs[0]};
  }

 private:
  void MakeRow(const Call& call, Size example, Size start, float* row) const override {
    const Size width = Input(call).width;
    const auto taps_before = [&](Size time) {
      return std::min(CeilDiv(std::max<Size>(time - start, 0), dilation_), taps_);
    };
    const auto add = [&](Size begin, Size end) {
      const In x{begin < end ? Step(call, example, start + begin * dilation_) : nullptr,
                 dilation_ * width};
      if (x.data) call.kernels.add_taps(x, kernel_ + begin * width, end - begin, width, row);
    };
    std::fill_n(row, width, 0.0f);
    add(0, taps_before(0));
    add(taps_before(0), taps_before(Input(call).steps));
  }

  const float* const kernel_;
};

// Reduces a sequence over the steps that its mask, the second input, keeps. It carries the result
// so far, which for a mean is the sum, and then the number of those steps. A sum or a mean then
// carries the remainders of both, as Kernels::accumulate keeps them.
class Pooling final : public Operation {
 public:
  explicit Pooling(Loader& loader) : form_(loader.reader.OneOf<Form>("pooling", kNames)) {
    const auto& given = loader.inputs;
    const bool masked = given.size() == 2 && given[1].sequence && given[1].width == 1;
    loader.ExpectInputs(1 + masked);
    CheckFile(given[0].sequence, "a pooling reads something that is no sequence");
    results = {{given[0].width, false}};
    state_size = (given[0].width + 1) * (Sums() ? 2 : 1);
  }

  void Run(const Call& call) const override {
    const Binary extreme = form_ == kMax ? Binary::kMaximum : Binary::kMinimum;
    const Value& x = Input(call);
    for (Size b = 0; b < call.batch; ++b) {
      float *const total = call.state[b], &count = total[x.width];
      for (Size step = 0; step < x.steps; ++step) {
        if (inputs.size() == 2 && *Input(call, 1).Row(b, step) == 0) continue;
        if (Sums()) {
          float* const remainders = total + x.width + 1;
          call.kernels.accumulate(x.Row(b, step), total, remainders, x.width);
          const double steps = double{count} + remainders[x.width] + 1;
          count = steps;
          remainders[x.width] = steps - count;
        } else if (count++ == 0) {
          std::copy_n(x.Row(b, step), x.width, total);
        } else {
          call.kernels.binary(extreme, {total, false}, {x.Row(b, step), false}, total, x.width);
        }
      }
      const float divisor = form_ == kMean ? count : 1;
      call.kernels.binary(Binary::kDivide, {total, false}, {&divisor, true}, Result(call).Row(b, 0),
                          x.width);
    }
  }

  Size Steps(const Value* values) const override {
    const Size steps = Operation::Steps(values);
    if (steps == 0) Refuse("needs at least one step, got 0");
    return steps;
  }

 private:
  enum Form { kSum, kMean, kMax, kMin };
  static constexpr const char* kNames[] = {"sum", "mean", "max", "min"};

  bool Sums() const { return form_ == kSum || form_ == kMean; }

  const Form form_;
};

}  // namespace

std::unique_ptr<Operation> LoadWindow(Loader& from) { return std::make_unique<Window>(from); }
std::unique_ptr<Operation> LoadDepthwise(Loader& from) { return std::make_unique<Depthwise>(from); }
std::unique_ptr<Operation> LoadPool(Loader& from) { return std::make_unique<Pooling>(from); }

}  // namespace compressproj
