// A *loop* takes a recurrent cell through all the steps of a batch of sequences.
//
// A step multiplies the state h by the recurrent matrix, and adds the bias and the step's input,
// which the caller has projected already. That gives the *pre-activations* z, one group for each
// gate. From them the cell makes its output m, and an LSTM also its new c. The next h is m, or m
// times the projection if there is one. A name that begins with d is a gradient.
#pragma once

#include "base/matrix.h"

namespace compressproj {

// A GRU applies its reset gate to the recurrent product, or else first, to that product's input.
enum class CellKind { kElman, kLstm, kCoupledLstm, kGru, kResetFirstGru };
enum class Activation { kLinear, kTanh, kSigmoid, kRelu };

// Both directions of a loop read this. A sequence is [steps][batch][...] if time_major, and else
// [batch][steps][...]. h has recurrent.inputs features, and c and m have units().
// The projection, and each pointer from `padding` on, may be null.
struct Loop {
  CellKind cell;
  Activation activation;
  bool reverse, time_major;
  float cap, clip;  // An LSTM's limits on c and on dz. 0 sets no limit.
  Size steps, batch;
  Matrix recurrent;
  const Matrix* projection;
  const float *bias, *h0, *c0;
  const bool* padding;       // A sequence that marks the steps that leave the state as it is.
  const bool* reset;         // A sequence that marks the steps that begin from a state of zeros.
  const float* scale;        // [batch][h]. It multiplies h before the recurrent product.
  const float* gate_scales;  // [gates][batch][h]. Each gate has its own, in place of `scale`.
  const float* noise;        // [steps][batch][units], always. It multiplies an LSTM's update.
  const float* gain;         // [gates · units]. With it, an LSTM normalises its recurrent product.

  float epsilon;           // of that normalisation
  bool normalizes_inputs;  // The step's input is added to the product before it, and not after.
  bool update_first;  // An LSTM's gates are in Lingvo's order, in which g comes before i and f.

  // Zoneout is on if its rate is above 0. Each feature of the state holds on to that share of its
  // old value, or to the share that these give, which are [steps][batch][features], always.
  float zoneout;
  const float *held_h, *held_c;

  bool lstm() const { return cell == CellKind::kLstm || cell == CellKind::kCoupledLstm; }
  bool gru() const { return cell == CellKind::kGru || cell == CellKind::kResetFirstGru; }
  Size gates() const { return cell == CellKind::kElman ? 1 : cell == CellKind::kLstm ? 4 : 3; }
  Size units() const { return recurrent.outputs / gates(); }

  // A GRU's candidate has one more bias, which goes under the reset gate.
  Size biases() const { return recurrent.outputs + (cell == CellKind::kGru) * units(); }
};

struct LoopForward {
  const float* inputs;  // It may be the same array as `activations`.
  float* outputs;       // The h of every step.
  float *h, *c;         // The final state.

  // These sequences are kept for the gradients.
  float* activations;  // The gates.
  float* cells;        // An LSTM's c, or what a GRU's reset gate multiplies or makes.
  float* hidden;       // m, if there is a projection.
  float* standard;     // With a gain: the recurrent product, normalised.
  float* scales;       // With a gain: what each gate of that product was multiplied by.
};

struct LoopBackward {
  const float *activations, *outputs, *cells;
  const float *doutputs, *dh, *dc;
  float* dinputs;  // It may be the same array as `activations`.
  float *dbias, *dh0, *dc0;

  // From these sequences the caller computes the matrices' gradients.
  float* previous;  // The input of the recurrent product.
  float* dproduct;  // The gradient of the projection's result, or of a GRU's product with h.

  // These serve a loop with a gain.
  const float *standard, *scales;
  float* dgain;
  // The gradient of the recurrent product, and of the inputs if those were normalised with it.
  float* drecurrent;  // It may be the same array as `standard`.
};

}  // namespace compressproj
