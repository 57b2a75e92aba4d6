// The op of an optimizer's step on the weights kept, and that of a gradient's norm over them.
#pragma once

#include "product_ops.h"
#include "tf_variables.h"

namespace compressproj {

// These are in the order of Rule.
constexpr std::string_view kRules[] = {"sgd", "nesterov", "adam", "rmsprop", "centered rmsprop"};

// The gradient comes as a matrix: its values, with the mask of the weights if they have one.
inline void RequireDenseOrMasked(const Matrix& gradient) {
  Require(gradient.kind == Kind::kDiagonal || gradient.kind == Kind::kMasked,
          "The gradient must be dense or masked.");
}

// `variables` are the weights, and then their slots.
class UpdateOp {
 public:
  static Signature Declared() {
    return {"CompressprojUpdate",
            kMatrixInputs + Arguments{{"squares", "float"},
                                      {"numbers", "float"},
                                      {"variables", "count * resource"}},
            {},
            {{"layout", "list(int)"}, {"rule", "string"}, {"count", "int"}}};
  }

  explicit UpdateOp(const Attributes& attributes)
      : layout_(attributes.Ints("layout")),
        rule_(IndexOf(kRules, attributes.String("rule"))),
        count_(attributes.Int("count")) {}

  void Run(const Call& call) const {
    Require(rule_ < std::size(kRules) && count_ <= 1 + kMostSlots, "Unknown rule of an optimizer.");
    const ParsedMatrix gradient = ReadMatrix(layout_, call);
    RequireDenseOrMasked(gradient);
    Update update{static_cast<Rule>(rule_), {}, nullptr, {}, nullptr};
    const Size numbers = sizeof update.numbers / sizeof(float);
    std::memcpy(&update.numbers, call.input("numbers").Shaped({numbers}, "The numbers"),
                sizeof update.numbers);
    const LockedVariables variables(call, call.InputNumber("variables"), count_);
    const Dims dims = call.input("values").dims;
    update.squares = call.input("squares").Optional(dims, "The squares");
    update.weights = variables.Writable(0, dims);
    for (int i = 1; i < count_; ++i) update.slots[i - 1] = variables.Writable(i, dims);
    TfWorkspace workspace(call, 16.0 * gradient.value_count);
    ChosenEngine().update(workspace, gradient, update);
  }

 private:
  const Dims layout_;
  const std::size_t rule_;
  const Size count_;
};

class SquaredNormOp {
 public:
  static Signature Declared() {
    return {
        "CompressprojSquaredNorm", kMatrixInputs, {{"sum", "float"}}, {{"layout", "list(int)"}}};
  }

  explicit SquaredNormOp(const Attributes& attributes) : layout_(attributes.Ints("layout")) {}

  void Run(const Call& call) const {
    const ParsedMatrix gradient = ReadMatrix(layout_, call);
    RequireDenseOrMasked(gradient);
    float* sum = call.Output("sum", {});
    TfWorkspace workspace(call, 4.0 * gradient.value_count);
    *sum = ChosenEngine().squared_norm(workspace, gradient);
  }

 private:
  const Dims layout_;
};

}  // namespace compressproj
