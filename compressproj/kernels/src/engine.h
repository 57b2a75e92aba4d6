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

enum class CellKind { kElman, kLstm };
enum class Activation { kLinear, kTanh, kSigmoid, kRelu };

// What both directions of a loop read. Sequences are [steps][batch][...] if time_major, and else
// [batch][steps][...]. h has recurrent.inputs entries; c and m have recurrent.units().
struct Loop {
  CellKind cell;
  Activation activation;
  bool reverse, time_major;
  float cap;
  Size steps, batch;
  Matrix recurrent;
  const Matrix* projection;  // m -> h, or null
  const float *bias, *h0, *c0;
  const bool* padding;  // a sequence, or null
  const float* scale;   // [batch][h], applied before the recurrent product, or null
};

struct LoopForward {
  const float* inputs;  // may be the same array as `activations`
  float *outputs, *h, *c;
  float *activations, *cells, *hidden;  // the gates, c, and (with a projection) m of all steps
};

struct LoopBackward {
  const float *activations, *outputs, *cells;
  const float *doutputs, *dh, *dc;
  float* dinputs;  // may be the same array as `activations`
  float *dbias, *dh0, *dc0;
  float *previous, *dprojected;  // the recurrent product's input; the projection's gradient
};

struct Engine {
  // y = x W, or x Wᵀ.
  void (*product)(Workspace&, const Matrix&, bool transposed, Size rows, In x, Out y);
  // dvalues = xᵀ dy, where the matrix keeps weights.
  void (*weight_gradient)(Workspace&, const Matrix&, Size rows, In x, In dy, float* dvalues);
  void (*forward)(Workspace&, const Loop&, const LoopForward&);
  void (*backward)(Workspace&, const Loop&, const LoopBackward&);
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
