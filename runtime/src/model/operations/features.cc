// Operations that move the features of each row.
#include "model/selection.h"

namespace compressproj {
namespace {

// The type of the inputs' rows, side by side.
ValueType Joined(const Loader& loader) {
  CheckFile(!loader.inputs.empty(), "an operation has no inputs");
  ValueType joined{0, loader.inputs[0].sequence};
  for (const ValueType& part : loader.inputs) {
    CheckFile(part.sequence == joined.sequence, "a sequence is concatenated with something else");
    joined.width += part.width;
  }
  return joined;
}

// A gather reads one input. One that `assembles` reads several, and zeros.
class Gather final : public Operation {
 public:
  Gather(Loader& loader, bool assembles) {
    const bool sequence = (assembles ? Joined(loader) : loader.OnlyInput()).sequence;
    std::vector<Size> widths;
    for (const ValueType& part : loader.inputs) widths.push_back(part.width);
    selection_ = Selection(loader, widths, assembles);
    results = {{selection_.outputs(), sequence}};
  }

  Size ScratchFloats(Size, const Value*, int) const override { return 2 * inputs.size(); }

  void Run(const Call& call) const override {
    const auto rows = reinterpret_cast<const float**>(call.scratch);
    for (Size row = 0; row < call.batch * Result(call).steps; ++row) {
      for (std::size_t i = 0; i < inputs.size(); ++i) rows[i] = Input(call, i).Row(0, row);
      selection_.Run(rows, Result(call).Row(0, row));
    }
  }

 private:
  Selection selection_;
};

class Concatenate final : public Operation {
 public:
  explicit Concatenate(Loader& loader) { results = {Joined(loader)}; }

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

std::unique_ptr<Operation> LoadGather(Loader& from) {
  return std::make_unique<Gather>(from, false);
}
std::unique_ptr<Operation> LoadAssemble(Loader& from) {
  return std::make_unique<Gather>(from, true);
}
std::unique_ptr<Operation> LoadConcatenate(Loader& from) {
  return std::make_unique<Concatenate>(from);
}

}  // namespace compressproj
