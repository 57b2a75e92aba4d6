// Operations that move the features of each row.
#include "model/selection.h"

namespace compressproj {
namespace {

class Gather final : public Operation {
 public:
  explicit Gather(Loader& loader) : selection_(loader, loader.OnlyInput().width) {
    results = {{selection_.outputs(), loader.inputs[0].sequence}};
  }

  void Run(const Call& call) const override {
    selection_.Run(call.batch * Input(call).steps, Input(call).data, Result(call).data);
  }

 private:
  const Selection selection_;
};

class Concatenate final : public Operation {
 public:
  explicit Concatenate(Loader& loader) {
    ValueType joined{0, !loader.inputs.empty() && loader.inputs[0].sequence};
    for (const ValueType& part : loader.inputs) {
      CheckFile(part.sequence == joined.sequence, "a sequence is concatenated with something else");
      joined.width += part.width;
    }
    results = {joined};
  }

  void Run(const Call& call) const override {
    float* y = Result(call).data;
    for (Size row = 0; row < call.batch * Result(call).steps; ++row) {
      for (const Size input : inputs) {
        const Value& x = call.values[input];
        y = std::copy_n(x.Row(0, row), x.width, y);
      }
    }
  }
};

}  // namespace

std::unique_ptr<Operation> LoadGather(Loader& from) { return std::make_unique<Gather>(from); }
std::unique_ptr<Operation> LoadConcatenate(Loader& from) {
  return std::make_unique<Concatenate>(from);
}

}  // namespace compressproj
