// Operations on runs of a row's features, each of which is taken as a whole.
#include <algorithm>
#include <cmath>

#include "model/loader.h"

namespace compressproj {
namespace {

class Normalize final : public Operation {
 public:
  explicit Normalize(Loader& loader)
      : how_{loader.reader.Width("the size of a normalisation"), loader.reader.Float(),
             loader.reader.Flag("the flag for centring")},
        gain_(loader.OptionalFloats(how_.size)),
        bias_(loader.OptionalFloats(how_.size)) {
    results = {loader.OnlyInput()};
    loader.Runs(how_.size);
  }

  void Run(const Call& call) const override {
    const Value &x = Input(call), &y = Result(call);
    for (Size at = 0; at < call.batch * x.steps * x.width; at += how_.size) {
      call.kernels.normalize(how_, x.data + at, gain_, bias_, y.data + at);
    }
  }

 private:
  const Normalization how_;
  const float *const gain_, *const bias_;
};

// y = max(x - threshold, 0), with the threshold at which y sums to 1. Each round raises the
// threshold to the one that would be right for the entries still above it (Michelot, 1986).
void Sparsemax(const float* x, float* y, Size size) {
  const float largest = *std::max_element(x, x + size);
  double threshold = -1;  // It is counted from the largest entry.
  for (Size before = size + 1;;) {
    double sum = 0;
    Size above = 0;
    for (Size i = 0; i < size; ++i) {
      if (!(x[i] - largest <= threshold)) sum += x[i] - largest, ++above;
    }
    if (above >= before || above == 0) break;
    threshold = (sum - 1) / above;
    before = above;
  }
  for (Size i = 0; i < size; ++i) y[i] = std::max(x[i] - largest - threshold, 0.0);
}

class Softmax final : public Operation {
 public:
  explicit Softmax(Loader& loader)
      : form_(loader.reader.OneOf<Form>("form of softmax", kNames)),
        size_(loader.reader.Width("the size of a softmax")) {
    results = {loader.OnlyInput()};
    loader.Runs(size_);
  }

  void Run(const Call& call) const override {
    const Value &x = Input(call), &y = Result(call);
    for (Size at = 0; at < call.batch * x.steps * x.width; at += size_) {
      if (form_ == kSparse) {
        Sparsemax(x.data + at, y.data + at, size_);
      } else {
        call.kernels.softmax(x.data + at, y.data + at, size_, form_ == kLogarithm);
      }
    }
  }

 private:
  enum Form { kPlain, kLogarithm, kSparse };
  static constexpr const char* kNames[] = {"softmax", "log_softmax", "sparsemax"};

  const Form form_;
  const Size size_;
};

// Reads a row as [runs][count][inner], and takes away the middle axis.
class Reduce final : public Operation {
 public:
  explicit Reduce(Loader& loader)
      : form_(loader.reader.OneOf<Form>("reduction", kNames)),
        count_(loader.reader.Width("the count of a reduction")),
        inner_(loader.reader.Width("the inner size of a reduction")) {
    const ValueType x = loader.OnlyInput();
    results = {{loader.Runs(count_ * inner_) * inner_, x.sequence}};
    CheckFile(form_ != kArgmax || inner_ == 1, "an argmax is not over the last axis");
  }

  Size ScratchFloats(Size, const Value*, int) const override { return inner_; }

  void Run(const Call& call) const override {
    const Binary kind = form_ == kSum   ? Binary::kAdd
                        : form_ == kMin ? Binary::kMinimum
                                        : Binary::kMaximum;
    const Value& result = Result(call);
    const float* x = Input(call).data;
    for (float* y = result.data; y < result.Row(call.batch, 0); y += inner_, x += count_ * inner_) {
      if (form_ == kArgmax) {
        // As in Keras, a NaN counts as the least.
        const auto less = [](float a, float b) { return std::max(-INFINITY, a) < b; };
        *y = std::max_element(x, x + count_, less) - x;
      } else if (inner_ == 1) {
        *y = call.kernels.reduce(kind, x, count_);
      } else if (form_ == kSum && count_ > kMostPlainTerms) {
        std::fill_n(y, inner_, 0.0f);
        std::fill_n(call.scratch, inner_, 0.0f);
        for (Size i = 0; i < count_; ++i) {
          call.kernels.accumulate(x + i * inner_, y, call.scratch, inner_);
        }
      } else {
        std::copy_n(x, inner_, y);
        for (Size i = 1; i < count_; ++i) {
          call.kernels.binary(kind, {y, false}, {x + i * inner_, false}, y, inner_);
        }
      }
    }
  }

 private:
  enum Form { kSum, kMax, kMin, kArgmax };
  static constexpr const char* kNames[] = {"sum", "max", "min", "argmax"};

  const Form form_;
  const Size count_, inner_;
};

}  // namespace

std::unique_ptr<Operation> LoadNormalize(Loader& from) { return std::make_unique<Normalize>(from); }
std::unique_ptr<Operation> LoadSoftmax(Loader& from) { return std::make_unique<Softmax>(from); }
std::unique_ptr<Operation> LoadReduce(Loader& from) { return std::make_unique<Reduce>(from); }

}  // namespace compressproj
