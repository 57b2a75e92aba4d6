// The op that lays out a convolution's patches as rows, and its transpose, which is its gradient.
#pragma once

#include "base/require.h"
#include "tf_op.h"
#include "tf_workspace.h"

namespace compressproj {

// engine/engine.h gives the shapes. The transpose maps those of y to those of x.
class PatchesOp {
 public:
  static Signature Declared() {
    return {"CompressprojPatches",
            {{"x", "float"}, {"places", "int32"}, {"positions", "int32"}},
            {{"y", "float"}},
            {{"transposed", "bool"}}};
  }

  explicit PatchesOp(const Attributes& attributes) : transposed_(attributes.Bool("transposed")) {}

  void Run(const Call& call) const {
    const Input x = call.input("x"), places = call.input("places");
    Require(x.dims.size() == 3 && places.dims.size() == 2 && places.dims[1] > 0,
            "The input must have three axes, and the places two, with at least one tap.");
    const Size positions = *call.input("positions").Shaped<std::int32_t>({}, "The positions");
    const Size taps = places.dims[1], channels = transposed_ ? x.dims[2] / taps : x.dims[2];
    const Patches sizes{x.dims[0],      positions, channels,
                        places.dims[0], taps,      places.As<std::int32_t>()};
    Require(positions >= 0 && std::all_of(sizes.places, sizes.places + Count(places.dims),
                                          [&](Size place) { return place < positions; }),
            "A patch reaches outside the input.");
    const Dims plain{sizes.batch, positions, channels};
    const Dims patched{sizes.batch, sizes.patches, Count({channels, taps})};
    const float* from = x.Shaped(transposed_ ? patched : plain, "The input");
    float* to = call.Output("y", transposed_ ? plain : patched);
    if (channels == 0) return;
    TfWorkspace workspace(call, 16.0 * Count(patched));
    const Engine& engine = ChosenEngine();
    (transposed_ ? engine.add_patches : engine.write_patches)(workspace, sizes, from, to);
  }

 private:
  const bool transposed_;
};

}  // namespace compressproj
