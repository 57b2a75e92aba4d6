// The op of the softmax cross-entropy, and that of its gradient.
#pragma once

#include "base/require.h"
#include "tf_op.h"
#include "tf_workspace.h"

namespace compressproj {

inline Labelled ReadLabelled(const Call& call) {
  const Input logits = call.input("logits");
  Require(!logits.dims.empty() && logits.dims.back() > 0, "The logits need at least one class.");
  const Dims dims(logits.dims.begin(), logits.dims.end() - 1);
  const Labelled given{Count(dims), logits.dims.back(), logits.As(),
                       call.input("labels").Shaped<std::int32_t>(dims, "The labels")};
  const auto inside = [&](std::int32_t label) { return label >= 0 && label < given.classes; };
  Require(std::all_of(given.labels, given.labels + given.rows, inside),
          "A label is negative, or not below the number of classes.");
  return given;
}

inline double Work(const Labelled& given) { return 20.0 * given.rows * given.classes; }

// The second output is what the engine calls `scales`. Stored graphs know it as `log_totals`.
struct CrossEntropyOp {
  static Signature Declared() {
    return {"CompressprojCrossEntropy",
            {{"logits", "float"}, {"labels", "int32"}},
            {{"losses", "float"}, {"log_totals", "float"}},
            {}};
  }

  explicit CrossEntropyOp(const Attributes&) {}

  void Run(const Call& call) const {
    const Labelled given = ReadLabelled(call);
    float* losses = call.Output("losses", call.input("labels").dims);
    float* scales = call.Output("log_totals", {given.rows, 2});
    TfWorkspace workspace(call, Work(given));
    ChosenEngine().cross_entropy(workspace, given, losses, scales);
  }
};

struct CrossEntropyGradientOp {
  static Signature Declared() {
    return {"CompressprojCrossEntropyGradient",
            {{"logits", "float"}, {"labels", "int32"}, {"scales", "float"}, {"dlosses", "float"}},
            {{"dlogits", "float"}},
            {}};
  }

  explicit CrossEntropyGradientOp(const Attributes&) {}

  void Run(const Call& call) const {
    const Labelled given = ReadLabelled(call);
    const float* scales = call.input("scales").Shaped({given.rows, 2}, "The scales");
    const float* dlosses =
        call.input("dlosses").Shaped(call.input("labels").dims, "The gradient of the losses");
    const Dims dims = call.input("logits").dims;
    float* dlogits = call.OutputInPlace("dlogits", "logits", dims);
    TfWorkspace workspace(call, Work(given));
    ChosenEngine().cross_entropy_gradient(workspace, given, scales, dlosses, dlogits);
  }
};

}  // namespace compressproj
