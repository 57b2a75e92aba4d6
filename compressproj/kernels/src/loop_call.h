// Reads and checks what the two loop ops have in common. cells/loop.h says what it all means.
#pragma once

#include "product_ops.h"

namespace compressproj {

// These are in the order of CellKind and of Activation.
constexpr std::string_view kCells[] = {"elman", "lstm", "coupled lstm", "gru", "reset-first gru"};
constexpr std::string_view kActivations[] = {"linear", "tanh", "sigmoid", "relu"};

// `sequence` is the projected input of the forward op, and the activations of the backward one.
inline const Arguments kLoopInputs =
    Arguments{{"sequence", "float"}, {"bias", "float"},   {"h0", "float"},
              {"c0", "float"},       {"padding", "bool"}, {"scale", "float"}} +
    kMatrixInputs +
    Arguments{{"projection_values", "float"},
              {"projection_index", "int32"},
              {"projection_starts", "int32"},
              {"reset", "bool"},
              {"noise", "float"}};

// The second version of the ops adds layer normalisation, zoneout and Lingvo's order. A loop
// without those takes the first, whose signature stored graphs depend on.
inline const Arguments kSecondLoopInputs = {
    {"gain", "float"}, {"held_h", "float"}, {"held_c", "float"}};

inline const Arguments kLoopAttributes = {{"layout", "list(int)"},
                                          {"projection_layout", "list(int)"},
                                          {"cell", "string = ''"},
                                          {"activation", "string = ''"},
                                          {"reverse", "bool = false"},
                                          {"time_major", "bool = true"},
                                          {"cap", "float"},
                                          {"clip", "float"}};
inline const Arguments kSecondLoopAttributes =
    kLoopAttributes + Arguments{{"zoneout", "float"},
                                {"epsilon", "float"},
                                {"normalizes_inputs", "bool"},
                                {"update_first", "bool"}};

struct LoopAttributes {
  explicit LoopAttributes(const Attributes& attributes)
      : layout(attributes.Ints("layout")),
        projection_layout(attributes.Ints("projection_layout")),
        cell(IndexOf(kCells, attributes.String("cell"))),
        activation(IndexOf(kActivations, attributes.String("activation"))),
        reverse(attributes.Bool("reverse")),
        time_major(attributes.Bool("time_major")),
        cap(attributes.Float("cap")),
        clip(attributes.Float("clip")),
        zoneout(attributes.Float("zoneout")),
        epsilon(attributes.Float("epsilon")),
        normalizes_inputs(attributes.Bool("normalizes_inputs")),
        update_first(attributes.Bool("update_first")) {
    // A graph that version 0.1 stored has these four in one list of numbers.
    if (const Dims stored = attributes.Ints("options"); stored.size() == 4) {
      cell = stored[0], activation = stored[1], reverse = stored[2], time_major = stored[3];
    }
  }

  // A loop without a projection is given a matrix of no inputs.
  bool projected() const { return projection_layout.size() > 1 && projection_layout[1] > 0; }

  Dims layout, projection_layout;
  std::size_t cell, activation;
  bool reverse, time_major;
  float cap, clip, zoneout, epsilon;
  bool normalizes_inputs, update_first;
};

class LoopCall {
 public:
  LoopCall(const LoopAttributes& attributes, const Call& call, int version)
      : recurrent_(ReadMatrix(attributes.layout, call)) {
    Require(attributes.cell < std::size(kCells) && attributes.activation < std::size(kActivations),
            "Unknown cell or activation.");
    loop.cell = static_cast<CellKind>(attributes.cell);
    loop.activation = static_cast<Activation>(attributes.activation);
    loop.reverse = attributes.reverse;
    loop.time_major = attributes.time_major;
    loop.cap = attributes.cap;
    loop.clip = attributes.clip;
    ReadMatrices(attributes, call);
    ReadTensors(call);
    if (version > 1) ReadSecondVersion(attributes, call);
  }

  double work() const {
    return Work(loop.recurrent, loop.batch) + 100.0 * loop.batch * loop.recurrent.outputs;
  }

  Loop loop{};
  const float* sequence;
  Dims gates, outputs, cells, h, c;  // The shapes of three sequences, and of the state.
  Dims standard{0}, scales{0};       // Those of the sequences that a loop with a gain keeps.

 private:
  void ReadMatrices(const LoopAttributes& attributes, const Call& call) {
    const Matrix& recurrent = loop.recurrent = recurrent_;
    if (attributes.projected()) {
      projection_.reset(
          new ParsedMatrix(ReadMatrix(attributes.projection_layout, call, "projection_")));
      loop.projection = projection_.get();
    }
    const Size units = loop.units();
    Require(recurrent.outputs % loop.gates() == 0, "The gates must divide the recurrent matrix.");
    Require(projection_ ? loop.lstm() && projection_->inputs == units &&
                              projection_->outputs == recurrent.inputs
                        : recurrent.inputs == units,
            "The recurrent matrix and the projection do not fit each other.");
  }

  void ReadTensors(const Call& call) {
    const Size units = loop.units();
    const Input given = call.input("sequence");
    Require(given.dims.size() == 3, "A sequence must have three axes.");
    loop.steps = given.dims[loop.time_major ? 0 : 1];
    loop.batch = given.dims[loop.time_major ? 1 : 0];
    gates = WithLast(given.dims, loop.recurrent.outputs);
    outputs = WithLast(gates, loop.recurrent.inputs);
    cells = WithLast(gates, loop.gates() > 1 ? units : 0);
    h = {loop.batch, loop.recurrent.inputs};
    c = loop.lstm() ? Dims{loop.batch, units} : Dims{0};
    sequence = given.Shaped(gates, "The projected input");
    loop.bias = call.input("bias").Shaped({loop.biases()}, "The bias");
    loop.h0 = call.input("h0").Shaped(h, "The initial h");
    loop.c0 = call.input("c0").Shaped(c, "The initial c");
    loop.padding = call.input("padding").Optional<bool>({gates[0], gates[1]}, "The padding");
    const Input scale = call.input("scale");
    if (scale.dims.size() == 3) {
      Require(loop.recurrent.kind <= Kind::kMasked && loop.recurrent.groups == loop.gates(),
              "This matrix cannot be cut into its gates.");
      loop.gate_scales = scale.Shaped({loop.gates(), h[0], h[1]}, "The recurrent scale");
    } else {
      loop.scale = scale.Optional(h, "The recurrent scale");
    }
    loop.reset = call.input("reset").Optional<bool>({gates[0], gates[1]}, "The resets");
    loop.noise = call.input("noise").Optional({loop.steps, loop.batch, units}, "The noise");
  }

  void ReadSecondVersion(const LoopAttributes& attributes, const Call& call) {
    loop.gain = call.input("gain").Optional({loop.recurrent.outputs}, "The gain");
    Require(!loop.gain || loop.lstm(), "Only an LSTM has layer normalisation.");
    if (loop.gain) standard = gates, scales = WithLast(gates, loop.gates());
    loop.zoneout = attributes.zoneout;
    loop.epsilon = attributes.epsilon;
    loop.normalizes_inputs = attributes.normalizes_inputs;
    loop.update_first = attributes.update_first;
    const auto held = [&](const char* name, Size features) {
      return call.input(name).Optional({loop.steps, loop.batch, features}, "Zoneout's mask");
    };
    loop.held_h = held("held_h", loop.recurrent.inputs);
    loop.held_c = held("held_c", loop.units());
  }

  const ParsedMatrix recurrent_;
  std::unique_ptr<const ParsedMatrix> projection_;
};

}  // namespace compressproj
