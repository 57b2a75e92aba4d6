// The op of a convolution, and that of its weights' gradient. engine/engine.h gives the shapes.
#pragma once

#include "product_ops.h"

namespace compressproj {

inline const Arguments kConvolutionInputs =
    kMatrixInputs + Arguments{{"places", "int32"}, {"positions", "int32"}};

struct ConvolutionCall {
  ConvolutionCall(const Dims& layout, const Call& call) : matrix(ReadMatrix(layout, call)) {
    const Input given = call.input("x"), places = call.input("places");
    Require(
        given.dims.size() == 3 && places.dims.size() == 2 && places.dims[1] > 0 &&
            matrix.inputs % places.dims[1] == 0,
        "The input must have three axes, and the places two, with taps that divide the inputs.");
    const Size positions = *call.input("positions").Shaped<std::int32_t>({}, "The positions");
    const Size batch = given.dims[0], patches = places.dims[0], taps = places.dims[1];
    sizes = {batch, positions, matrix.inputs / taps, patches, taps, places.As<std::int32_t>()};
    Require(positions >= 0 && std::all_of(sizes.places, sizes.places + patches * taps,
                                          [&](Size place) { return place < positions; }),
            "A patch reaches outside the input.");
    x = {batch, positions, sizes.channels};
    y = {batch, patches, matrix.outputs};
  }

  double work() const { return Work(matrix, Count({sizes.batch, sizes.patches})); }

  const ParsedMatrix matrix;
  Patches sizes;
  Dims x, y;
};

// If it is transposed, its input has the shape of y, and its output that of x.
class ConvolutionOp {
 public:
  static Signature Declared() {
    return {"CompressprojConvolution",
            Arguments{{"x", "float"}} + kConvolutionInputs,
            {{"y", "float"}},
            {{"layout", "list(int)"}, {"transposed", "bool"}}};
  }

  explicit ConvolutionOp(const Attributes& attributes)
      : layout_(attributes.Ints("layout")), transposed_(attributes.Bool("transposed")) {}

  void Run(const Call& call) const {
    const ConvolutionCall given(layout_, call);
    const float* from = call.input("x").Shaped(transposed_ ? given.y : given.x, "The input");
    float* to = call.Output("y", transposed_ ? given.x : given.y);
    TfWorkspace workspace(call, given.work());
    ChosenEngine().convolve(workspace, given.matrix, given.sizes, transposed_, from, to);
  }

 private:
  const Dims layout_;
  const bool transposed_;
};

class ConvolutionGradientOp {
 public:
  static Signature Declared() {
    return {"CompressprojConvolutionGradient",
            Arguments{{"x", "float"}, {"dy", "float"}} + kConvolutionInputs,
            {{"dvalues", "float"}},
            {{"layout", "list(int)"}}};
  }

  explicit ConvolutionGradientOp(const Attributes& attributes)
      : layout_(attributes.Ints("layout")) {}

  void Run(const Call& call) const {
    const ConvolutionCall given(layout_, call);
    const float* x = call.input("x").Shaped(given.x, "The input");
    const float* dy = call.input("dy").Shaped(given.y, "dy");
    float* dvalues = call.Output("dvalues", call.input("values").dims);
    TfWorkspace workspace(call, given.work());
    ChosenEngine().convolve_gradient(workspace, given.matrix, given.sizes, x, dy, dvalues);
  }

 private:
  const Dims layout_;
};

}  // namespace compressproj
