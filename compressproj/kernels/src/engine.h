// What the kernels offer, over plain arrays. engine.cc is compiled once for each instruction set.
#pragma once

#include "layout.h"
#include "team.h"

namespace compressproj {

// The threads and scratch memory of one op.
class Workspace {
 public:
  Workspace(Size threads, double work) : team(threads, work) {}
  virtual ~Workspace() = default;

  // Uninitialised, and kept until the op ends. Not for use inside Team::For.
  template <typename T>
  T* Allocate(Size count) {
    return static_cast<T*>(AllocateBytes(count * static_cast<Size>(sizeof(T))));
  }

  Team team;

 private:
  virtual void* AllocateBytes(Size bytes) = 0;
};

// A GRU applies its reset gate to the recurrent product, or else first, to that product's input.
enum class CellKind { kElman, kLstm, kCoupledLstm, kGru, kResetFirstGru };
enum class Activation { kLinear, kTanh, kSigmoid, kRelu };

// What both directions of a loop read. Sequences are [steps][batch][...] if time_major, and else
// [batch][steps][...]. h has recurrent.inputs entries; c and m have recurrent.units().
struct Loop {
  CellKind cell;
  Activation activation;
  bool reverse, time_major;
  float cap, clip;  // of c, and of the pre-activations' gradient; 0 for none
  Size steps, batch;
  Matrix recurrent;
  const Matrix* projection;  // m -> h, or null
  const float *bias, *h0, *c0;
  const bool* padding;       // a sequence, or null
  const bool* reset;         // likewise: the steps that begin from a state of zeros
  const float* scale;        // [batch][h], applied before the recurrent product, or null
  const float* gate_scales;  // [gates][batch][h], in place of `scale`, or null
  const float* noise;        // [steps][batch][units], always: scales an LSTM's update; or null

  bool lstm() const { return cell == CellKind::kLstm || cell == CellKind::kCoupledLstm; }
  bool gru() const { return cell == CellKind::kGru || cell == CellKind::kResetFirstGru; }

  // A GRU's candidate has one more bias, which goes under the reset gate.
  Size biases() const { return recurrent.outputs + (cell == CellKind::kGru) * recurrent.units(); }
};

struct LoopForward {
  const float* inputs;  // may be the same array as `activations`
  float *outputs, *h, *c;
  // Of all steps: the gates; c, or what a GRU's reset gate meets or makes; m, with a projection.
  float *activations, *cells, *hidden;
};

struct LoopBackward {
  const float *activations, *outputs, *cells;
  const float *doutputs, *dh, *dc;
  float* dinputs;  // may be the same array as `activations`
  float *dbias, *dh0, *dc0;
  float* previous;  // the recurrent product's input
  float* dproduct;  // the gradient of the projection's result, or of a GRU's product with h
};

struct Labelled {
  Size rows, classes;
  const float* logits;
  const std::int32_t* labels;  // all below `classes`
};

struct Engine {
  // y = x W, or x Wᵀ.
  void (*product)(Workspace&, const Matrix&, bool transposed, Size rows, In x, Out y);
  // dvalues = xᵀ dy, where the matrix keeps weights.
  void (*weight_gradient)(Workspace&, const Matrix&, Size rows, In x, In dy, float* dvalues);
  void (*forward)(Workspace&, const Loop&, const LoopForward&);
  void (*backward)(Workspace&, const Loop&, const LoopBackward&);
  void (*cross_entropy)(Workspace&, const Labelled&, float* losses, float* scales);
  void (*cross_entropy_gradient)(Workspace&, const Labelled&, const float* scales,
                                 const float* dlosses, float* dlogits);
};

namespace portable {
extern const Engine kEngine;
}
namespace avx2 {
extern const Engine kEngine;
}
namespace avx512 {
extern const Engine kEngine;
}

}  // namespace compressproj
