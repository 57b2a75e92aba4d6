// A cell's whole forward loop as one op, and its whole backward loop as another.
#pragma once

#include "loop_call.h"

namespace compressproj {

template <int kVersion>
class LoopOp {
 public:
  static Signature Declared() {
    const Arguments outputs = {{"outputs", "float"},     {"h", "float"},     {"c", "float"},
                               {"activations", "float"}, {"cells", "float"}, {"hidden", "float"}};
    if (kVersion == 1) return {"CompressprojLoop", kLoopInputs, outputs, kLoopAttributes};
    return {"CompressprojLoopV2", kLoopInputs + kSecondLoopInputs,
            outputs + Arguments{{"standard", "float"}, {"scales", "float"}}, kSecondLoopAttributes};
  }

  explicit LoopOp(const Attributes& attributes) : attributes_(attributes) {}

  void Run(const Call& call) const {
    const LoopCall given(attributes_, call, kVersion);
    LoopForward io{};
    io.inputs = given.sequence;
    io.outputs = call.Output("outputs", given.outputs);
    io.h = call.Output("h", given.h);
    io.c = call.Output("c", given.c);
    io.activations = call.OutputInPlace("activations", "sequence", given.gates);
    io.cells = call.Output("cells", given.cells);
    io.hidden = call.Output("hidden", given.loop.projection ? given.cells : Dims{0});
    if (kVersion > 1) {
      io.standard = call.Output("standard", given.standard);
      io.scales = call.Output("scales", given.scales);
    }
    TfWorkspace workspace(call, given.work());
    ChosenEngine().forward(workspace, given.loop, io);
  }

 private:
  const LoopAttributes attributes_;
};

template <int kVersion>
class LoopGradientOp {
 public:
  static Signature Declared() {
    const Arguments inputs = kLoopInputs + Arguments{{"outputs", "float"},
                                                     {"cells", "float"},
                                                     {"doutputs", "float"},
                                                     {"dh", "float"},
                                                     {"dc", "float"}};
    const Arguments outputs = {{"dinputs", "float"}, {"dbias", "float"},    {"dh0", "float"},
                               {"dc0", "float"},     {"previous", "float"}, {"dproduct", "float"}};
    if (kVersion == 1) return {"CompressprojLoopGradient", inputs, outputs, kLoopAttributes};
    return {"CompressprojLoopGradientV2",
            inputs + kSecondLoopInputs + Arguments{{"standard", "float"}, {"scales", "float"}},
            outputs + Arguments{{"dgain", "float"}, {"drecurrent", "float"}},
            kSecondLoopAttributes};
  }

  explicit LoopGradientOp(const Attributes& attributes) : attributes_(attributes) {}

  void Run(const Call& call) const {
    const LoopCall given(attributes_, call, kVersion);
    const Loop& loop = given.loop;
    LoopBackward io{};
    io.activations = given.sequence;
    io.outputs = call.input("outputs").Shaped(given.outputs, "The outputs");
    io.cells = call.input("cells").Shaped(given.cells, "The cell states");
    io.doutputs = call.input("doutputs").Shaped(given.outputs, "The gradient of the outputs");
    io.dh = call.input("dh").Shaped(given.h, "The gradient of h");
    io.dc = call.input("dc").Shaped(given.c, "The gradient of c");
    io.dinputs = call.OutputInPlace("dinputs", "sequence", given.gates);
    io.dbias = call.Output("dbias", {loop.biases()});
    io.dh0 = call.Output("dh0", given.h);
    io.dc0 = call.Output("dc0", given.c);
    io.previous = call.Output("previous", given.outputs);
    io.dproduct = call.Output("dproduct", loop.projection ? given.outputs
                                          : loop.gru()    ? given.gates
                                                          : Dims{0});
    if (kVersion > 1) {
      io.standard = call.input("standard").Shaped(given.standard, "The normalised product");
      io.scales = call.input("scales").Shaped(given.scales, "The scales of the gates");
      io.dgain = call.Output("dgain", {loop.gain ? loop.recurrent.outputs : 0});
      io.drecurrent = call.OutputInPlace("drecurrent", "standard", given.standard);
    }
    TfWorkspace workspace(call, given.work());
    ChosenEngine().backward(workspace, loop, io);
  }

 private:
  const LoopAttributes attributes_;
};

}  // namespace compressproj
