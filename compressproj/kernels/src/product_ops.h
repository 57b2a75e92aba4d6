// The op of a product, and that of its weights' gradient.
#pragma once

#include "base/require.h"
#include "tf_op.h"
#include "tf_workspace.h"

namespace compressproj {

// A matrix reaches an op as three inputs, in this order, and an attribute with its layout.
inline const Arguments kMatrixInputs = {
    {"values", "float"}, {"index", "int32"}, {"starts", "int32"}};

// `prefix` begins the names of its inputs.
inline ParsedMatrix ReadMatrix(const Dims& layout, const Call& call,
                               const std::string& prefix = "") {
  const Input values = call.input(prefix + "values"), index = call.input(prefix + "index");
  const Input starts = call.input(prefix + "starts");
  return {layout,
          {values.As(), index.As<std::int32_t>(), starts.As<std::int32_t>(), Count(values.dims),
           Count(index.dims), Count(starts.dims)}};
}

// Reading a weight costs about as much as multiplying it by eight rows.
inline double Work(const Matrix& matrix, Size rows) {
  if (matrix.kind == Kind::kPermutation) return 8.0 * rows * matrix.outputs;
  const Size uses = matrix.kind == Kind::kShared ? matrix.copies() : 1;
  return matrix.value_count * (1.0 * uses * rows + 8);
}

inline Dims WithLast(Dims dims, Size last) {
  Require(!dims.empty(), "The input must have at least one axis.");
  dims.back() = last;
  return dims;
}

// y = x W, or x Wᵀ. Each call packs the weights anew, so nothing goes stale when they change.
class ProductOp {
 public:
  static Signature Declared() {
    return {"CompressprojProduct",
            Arguments{{"x", "float"}} + kMatrixInputs,
            {{"y", "float"}},
            {{"layout", "list(int)"}, {"transposed", "int"}}};
  }

  explicit ProductOp(const Attributes& attributes)
      : layout_(attributes.Ints("layout")), transposed_(attributes.Int("transposed")) {}

  void Run(const Call& call) const {
    const Input x = call.input("x");
    const ParsedMatrix matrix = ReadMatrix(layout_, call);
    const Size taken = transposed_ ? matrix.outputs : matrix.inputs;
    const Size given = transposed_ ? matrix.inputs : matrix.outputs;
    const In in{x.Shaped(WithLast(x.dims, taken), "The input"), taken};
    const Out out{call.Output("y", WithLast(x.dims, given)), given};
    const Size rows = Count(x.dims) / taken;
    if (rows == 0) return;
    TfWorkspace lent(call, Work(matrix, rows));
    Workspace& workspace = lent;
    const auto product = ChosenEngine().prepare(workspace, matrix, {transposed_, rows, 1});
    const Size floats = product->ScratchFloats(rows, workspace.team.size());
    Scratch scratch{floats ? workspace.Allocate<float>(floats) : nullptr};
    product->Run(workspace.team, rows, in, out, scratch);
  }

 private:
  const Dims layout_;
  const bool transposed_;
};

// dvalues = xᵀ dy, where the matrix keeps weights. With `kept_only` it is undefined under a mask.
class WeightGradientOp {
 public:
  static Signature Declared() {
    return {"CompressprojWeightGradient",
            Arguments{{"x", "float"}, {"dy", "float"}} + kMatrixInputs,
            {{"dvalues", "float"}},
            {{"layout", "list(int)"}, {"kept_only", "bool = false"}}};
  }

  explicit WeightGradientOp(const Attributes& attributes)
      : layout_(attributes.Ints("layout")), kept_only_(attributes.Bool("kept_only")) {}

  void Run(const Call& call) const {
    const Input x = call.input("x");
    const ParsedMatrix matrix = ReadMatrix(layout_, call);
    const In in{x.Shaped(WithLast(x.dims, matrix.inputs), "The input"), matrix.inputs};
    const In dy{call.input("dy").Shaped(WithLast(x.dims, matrix.outputs), "dy"), matrix.outputs};
    float* dvalues = call.Output("dvalues", call.input("values").dims);
    const Size rows = Count(x.dims) / matrix.inputs;
    TfWorkspace workspace(call, Work(matrix, rows));
    ChosenEngine().weight_gradient(workspace, matrix, rows, in, dy, dvalues, kept_only_);
  }

 private:
  const Dims layout_;
  const bool kept_only_;
};

}  // namespace compressproj
