// The op that looks up rows of a sparse matrix, and that of its gradient.
#pragma once

#include "product_ops.h"

namespace compressproj {

struct LookupCall {
  LookupCall(const Dims& layout, const Call& call)
      : matrix(ReadMatrix(layout, call)), ids(call.input("ids")), count(Count(ids.dims)) {
    Require(matrix.kind == Kind::kSparse, "Only a sparse matrix has a native lookup.");
    for (Size i = 0; i < count; ++i) {
      const std::int32_t id = ids.As<std::int32_t>()[i];
      if (id >= 0 && id < matrix.inputs) continue;
      throw std::invalid_argument("The id " + std::to_string(id) + " is not in [0, " +
                                  std::to_string(matrix.inputs) + ").");
    }
    rows = ids.dims;
    rows.push_back(matrix.outputs);
  }

  double work() const { return 50.0 * count * matrix.grid_columns(); }

  const ParsedMatrix matrix;
  const Input ids;
  const Size count;
  Dims rows;  // The shape of the result.
};

class LookupOp {
 public:
  static Signature Declared() {
    return {"CompressprojLookup",
            Arguments{{"ids", "int32"}} + kMatrixInputs,
            {{"rows", "float"}},
            {{"layout", "list(int)"}}};
  }

  explicit LookupOp(const Attributes& attributes) : layout_(attributes.Ints("layout")) {}

  void Run(const Call& call) const {
    const LookupCall given(layout_, call);
    const Out rows{call.Output("rows", given.rows), given.matrix.outputs};
    TfWorkspace workspace(call, given.work());
    ChosenEngine().look_up(workspace, given.matrix, given.count, given.ids.As<std::int32_t>(),
                           rows);
  }

 private:
  const Dims layout_;
};

class LookupGradientOp {
 public:
  static Signature Declared() {
    return {"CompressprojLookupGradient",
            Arguments{{"ids", "int32"}, {"drows", "float"}} + kMatrixInputs,
            {{"dvalues", "float"}},
            {{"layout", "list(int)"}}};
  }

  explicit LookupGradientOp(const Attributes& attributes) : layout_(attributes.Ints("layout")) {}

  void Run(const Call& call) const {
    const LookupCall given(layout_, call);
    const In drows{call.input("drows").Shaped(given.rows, "drows"), given.matrix.outputs};
    float* dvalues = call.Output("dvalues", call.input("values").dims);
    TfWorkspace workspace(call, given.work());
    ChosenEngine().look_up_gradient(workspace, given.matrix, given.count,
                                    given.ids.As<std::int32_t>(), drows, dvalues);
  }

 private:
  const Dims layout_;
};

}  // namespace compressproj
