// The TensorFlow ops: each checks its tensors, and hands plain arrays to an engine.
#include <algorithm>
#include <optional>

#include "tf_call.h"

namespace compressproj {
namespace {

int BestIsa() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi"))
    return 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
  return avx512 ? 2 : 1;
#else
  return 0;
#endif
}

const Engine& EngineFor(const Attributes& attributes) {
  Require(attributes.isa >= 0 && attributes.isa <= BestIsa(),
          "This processor lacks the instruction set that the op was traced for.");
#if defined(__x86_64__)
  if (attributes.isa == 2) return avx512::kEngine;
  if (attributes.isa == 1) return avx2::kEngine;
#endif
  return portable::kEngine;
}

// From the inputs `first` to `first + 2`.
Matrix ReadMatrix(const Call& call, const Dims& layout, int first) {
  const Input values = call.input(first), index = call.input(first + 1);
  const Input starts = call.input(first + 2);
  const Matrix matrix{Layout::Parse(layout), values.As(), index.As<std::int32_t>(),
                      starts.As<std::int32_t>(), Count(values.dims)};
  matrix.Check(Count(index.dims), Count(starts.dims));
  return matrix;
}

// Reading a weight costs about as much as multiplying it by eight rows.
double Work(const Matrix& matrix, Size rows) { return matrix.value_count * (rows + 8.0); }

Dims WithLast(Dims dims, Size last) {
  Require(!dims.empty(), "The input must have at least one axis.");
  dims.back() = last;
  return dims;
}

void ProductOp(const Attributes& attributes, const Call& call) {
  const Input x = call.input(0);
  const Matrix matrix = ReadMatrix(call, attributes.layout, 1);
  const bool transposed = attributes.transposed;
  const Size taken = transposed ? matrix.outputs : matrix.inputs;
  const Size given = transposed ? matrix.inputs : matrix.outputs;
  const In in{x.Shaped(WithLast(x.dims, taken), "The input"), taken};
  const Out out{call.Output(0, WithLast(x.dims, given)), given};
  const Size rows = Count(x.dims) / taken;
  TfWorkspace workspace(call, attributes.threads, Work(matrix, rows));
  EngineFor(attributes).product(workspace, matrix, transposed, rows, in, out);
}

void WeightGradientOp(const Attributes& attributes, const Call& call) {
  const Input x = call.input(0);
  const Matrix matrix = ReadMatrix(call, attributes.layout, 2);
  const In in{x.Shaped(WithLast(x.dims, matrix.inputs), "The input"), matrix.inputs};
  const In dy{call.input(1).Shaped(WithLast(x.dims, matrix.outputs), "dy"), matrix.outputs};
  float* dvalues = call.Output(0, call.input(2).dims);
  const Size rows = Count(x.dims) / matrix.inputs;
  TfWorkspace workspace(call, attributes.threads, Work(matrix, rows));
  EngineFor(attributes).weight_gradient(workspace, matrix, rows, in, dy, dvalues);
}

// The first fourteen inputs of both loop ops, and the shapes that follow from them.
struct LoopCall {
  LoopCall(const Attributes& attributes, const Call& call) {
    const Dims& options = attributes.options;
    Require(options.size() == 4 && options[0] >= 0 && options[0] <= 4 && options[1] >= 0 &&
                options[1] <= 3,
            "Unknown cell or activation.");
    loop.cell = static_cast<CellKind>(options[0]);
    loop.activation = static_cast<Activation>(options[1]);
    loop.reverse = options[2];
    loop.time_major = options[3];
    loop.cap = attributes.cap;
    loop.clip = attributes.clip;
    const bool lstm = loop.lstm();

    const Matrix& recurrent = loop.recurrent = ReadMatrix(call, attributes.layout, 6);
    if (attributes.projection_layout.size() > 1 && attributes.projection_layout[1] > 0) {
      projection = ReadMatrix(call, attributes.projection_layout, 9);
      loop.projection = &*projection;
    }
    const Size units = recurrent.units();
    const Size groups = loop.cell == CellKind::kElman ? 1 : loop.cell == CellKind::kLstm ? 4 : 3;
    Require(recurrent.groups == groups, "The recurrent matrix needs one group a gate.");
    Require(projection
                ? lstm && projection->inputs == units && projection->outputs == recurrent.inputs
                : recurrent.inputs == units,
            "The recurrent matrix and the projection do not fit each other.");

    const Input inputs = call.input(0);
    Require(inputs.dims.size() == 3, "A sequence must have three axes.");
    loop.steps = inputs.dims[loop.time_major ? 0 : 1];
    loop.batch = inputs.dims[loop.time_major ? 1 : 0];
    gates = WithLast(inputs.dims, recurrent.outputs);
    outputs = WithLast(gates, recurrent.inputs);
    cells = WithLast(gates, groups > 1 ? units : 0);
    h = {loop.batch, recurrent.inputs};
    c = lstm ? Dims{loop.batch, units} : Dims{0};
    first = inputs.Shaped(gates, "The projected input");
    loop.bias = call.input(1).Shaped({loop.biases()}, "The bias");
    loop.h0 = call.input(2).Shaped(h, "The initial h");
    loop.c0 = call.input(3).Shaped(c, "The initial c");
    loop.padding = call.input(4).Optional<bool>({gates[0], gates[1]}, "The padding");
    const Input scale = call.input(5);
    if (scale.dims.size() == 3) {
      loop.gate_scales = scale.Shaped({groups, h[0], h[1]}, "The recurrent scale");
    } else {
      loop.scale = scale.Optional(h, "The recurrent scale");
    }
    loop.reset = call.input(12).Optional<bool>({gates[0], gates[1]}, "The resets");
    loop.noise = call.input(13).Optional({loop.steps, loop.batch, units}, "The noise");
  }

  double work() const {
    return Work(loop.recurrent, loop.batch) + 100.0 * loop.batch * loop.recurrent.outputs;
  }

  Loop loop{};
  std::optional<Matrix> projection;
  const float* first;
  Dims gates, outputs, cells, h, c;
};

void LoopOp(const Attributes& attributes, const Call& call) {
  const LoopCall given(attributes, call);
  const LoopForward io{given.first,
                       call.Output(0, given.outputs),
                       call.Output(1, given.h),
                       call.Output(2, given.c),
                       call.OutputInPlace(3, given.gates),
                       call.Output(4, given.cells),
                       call.Output(5, given.projection ? given.cells : Dims{0})};
  TfWorkspace workspace(call, attributes.threads, given.work());
  EngineFor(attributes).forward(workspace, given.loop, io);
}

void LoopGradientOp(const Attributes& attributes, const Call& call) {
  const LoopCall given(attributes, call);
  const Dims dproduct = given.projection ? given.outputs : given.loop.gru() ? given.gates : Dims{0};
  const LoopBackward io{given.first,
                        call.input(14).Shaped(given.outputs, "The outputs"),
                        call.input(15).Shaped(given.cells, "The cell states"),
                        call.input(16).Shaped(given.outputs, "The gradient of the outputs"),
                        call.input(17).Shaped(given.h, "The gradient of h"),
                        call.input(18).Shaped(given.c, "The gradient of c"),
                        call.OutputInPlace(0, given.gates),
                        call.Output(1, {given.loop.biases()}),
                        call.Output(2, given.h),
                        call.Output(3, given.c),
                        call.Output(4, given.outputs),
                        call.Output(5, dproduct)};
  TfWorkspace workspace(call, attributes.threads, given.work());
  EngineFor(attributes).backward(workspace, given.loop, io);
}

// From the first two inputs.
Labelled ReadLabelled(const Call& call) {
  const Input logits = call.input(0);
  Require(!logits.dims.empty() && logits.dims.back() > 0, "The logits need at least one class.");
  const Dims dims(logits.dims.begin(), logits.dims.end() - 1);
  const Labelled given{Count(dims), logits.dims.back(), logits.As(),
                       call.input(1).Shaped<std::int32_t>(dims, "The labels")};
  const auto inside = [&](std::int32_t label) { return label >= 0 && label < given.classes; };
  Require(std::all_of(given.labels, given.labels + given.rows, inside),
          "A label is negative, or not below the number of classes.");
  return given;
}

void CrossEntropyOp(const Attributes& attributes, const Call& call) {
  const Labelled given = ReadLabelled(call);
  float *losses = call.Output(0, call.input(1).dims), *scales = call.Output(1, {given.rows, 2});
  TfWorkspace workspace(call, attributes.threads, 20.0 * given.rows * given.classes);
  EngineFor(attributes).cross_entropy(workspace, given, losses, scales);
}

void CrossEntropyGradientOp(const Attributes& attributes, const Call& call) {
  const Labelled given = ReadLabelled(call);
  const float* scales = call.input(2).Shaped({given.rows, 2}, "The scales");
  const float* dlosses = call.input(3).Shaped(call.input(1).dims, "The gradient of the losses");
  const Dims dims = call.input(0).dims;
  float* dlogits = call.OutputInPlace(0, dims);
  TfWorkspace workspace(call, attributes.threads, 20.0 * given.rows * given.classes);
  EngineFor(attributes).cross_entropy_gradient(workspace, given, scales, dlosses, dlogits);
}

// Returns what went wrong, if anything did.
std::string RegisterOps() try {
  const Specs matrix = {"values: float", "index: int32", "starts: int32"};
  RegisterOp<ProductOp>("CompressprojProduct", {{"x: float"}, matrix}, {"y: float"},
                        {"transposed: int"});
  RegisterOp<WeightGradientOp>("CompressprojWeightGradient",
                               {Specs{"x: float", "dy: float"}, matrix}, {"dvalues: float"}, {});

  const Specs sequence = {"sequence: float", "bias: float",   "h0: float",
                          "c0: float",       "padding: bool", "scale: float"};
  const Specs projection = {"projection_values: float", "projection_index: int32",
                            "projection_starts: int32"};
  const Specs options = {"projection_layout: list(int)", "options: list(int)", "cap: float",
                         "clip: float"};
  const Specs steps = {"reset: bool", "noise: float"};
  RegisterOp<LoopOp>("CompressprojLoop", {sequence, matrix, projection, steps},
                     {"outputs: float", "h: float", "c: float", "activations: float",
                      "cells: float", "hidden: float"},
                     options);
  const Specs saved = {"outputs: float", "cells: float", "doutputs: float", "dh: float",
                       "dc: float"};
  RegisterOp<LoopGradientOp>("CompressprojLoopGradient",
                             {sequence, matrix, projection, steps, saved},
                             {"dinputs: float", "dbias: float", "dh0: float", "dc0: float",
                              "previous: float", "dproduct: float"},
                             options);

  const Specs labelled = {"logits: float", "labels: int32"};
  RegisterOp<CrossEntropyOp>("CompressprojCrossEntropy", {labelled},
                             {"losses: float", "scales: float"}, {});
  RegisterOp<CrossEntropyGradientOp>("CompressprojCrossEntropyGradient",
                                     {labelled, Specs{"scales: float", "dlosses: float"}},
                                     {"dlogits: float"}, {});
  return "";
} catch (const std::exception& error) {
  return error.what();
}

const std::string kProblem = RegisterOps();

}  // namespace
}  // namespace compressproj

extern "C" {
[[gnu::visibility("default")]] const char* compressproj_problem() {
  return compressproj::kProblem.c_str();
}
[[gnu::visibility("default")]] int compressproj_best_isa() { return compressproj::BestIsa(); }
[[gnu::visibility("default")]] void compressproj_poison(int byte) { compressproj::poison = byte; }
}
