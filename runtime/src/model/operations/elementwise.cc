// Operations in which each entry of the result comes from the same entry of the inputs.
#include <algorithm>

#include "model/loader.h"

namespace compressproj {
namespace {

class Constant final : public Operation {
 public:
  explicit Constant(Loader& loader) {
    loader.ExpectInputs(0);
    const StoredFloats stored = loader.reader.Floats();
    row_ = loader.Keep(stored);
    results = {{stored.count, false}};
  }

  void Run(const Call& call) const override {
    const Value& y = Result(call);
    for (Size b = 0; b < call.batch; ++b) std::copy_n(row_, y.width, y.Row(b, 0));
  }

 private:
  const float* row_;
};

class OfOne final : public Operation {
 public:
  explicit OfOne(Loader& loader) : function_(loader.ReadFunction()) {
    results = {loader.OnlyInput()};
  }

  void Run(const Call& call) const override {
    const Value &x = Input(call), &y = Result(call);
    call.kernels.unary(function_, x.data, nullptr, y.data, call.batch * y.steps * y.width);
  }

 private:
  const Function function_;
};

// A side with one feature stands for all features, and one with one step for all steps.
class OfTwo final : public Operation {
 public:
  explicit OfTwo(Loader& loader) : kind_(loader.reader.OneOf<Binary>("function", kBinaryNames)) {
    loader.ExpectInputs(2);
    const ValueType a = loader.inputs[0], b = loader.inputs[1];
    CheckFile(a.width == b.width || a.width == 1 || b.width == 1,
              "the two sides of an operation have different widths");
    results = {{std::max(a.width, b.width), a.sequence || b.sequence}};
  }

  Size Steps(const Value* values) const override {
    const Size a = values[inputs[0]].steps, b = values[inputs[1]].steps;
    return a == 1 ? b : b == 1 ? a : Operation::Steps(values);
  }

  void Run(const Call& call) const override {
    const Value &a = Input(call, 0), &b = Input(call, 1), &y = Result(call);
    if (a.steps == b.steps && a.width == b.width) {
      const Size count = call.batch * y.steps * y.width;
      return call.kernels.binary(kind_, {a.data, false}, {b.data, false}, y.data, count);
    }
    for (Size example = 0; example < call.batch; ++example) {
      for (Size step = 0; step < y.steps; ++step) {
        const auto side = [&](const Value& x) {
          return Operand{x.Row(example, x.steps == 1 ? 0 : step), x.width == 1};
        };
        call.kernels.binary(kind_, side(a), side(b), y.Row(example, step), y.width);
      }
    }
  }

 private:
  const Binary kind_;
};

}  // namespace

std::unique_ptr<Operation> LoadConstant(Loader& from) { return std::make_unique<Constant>(from); }
std::unique_ptr<Operation> LoadUnary(Loader& from) { return std::make_unique<OfOne>(from); }
std::unique_ptr<Operation> LoadBinary(Loader& from) { return std::make_unique<OfTwo>(from); }

}  // namespace compressproj
