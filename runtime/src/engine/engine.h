// All that the kernels offer, over plain arrays. This is the one header that a caller includes.
#pragma once

#include <memory>

#include "base/instruction_set.h"
#include "base/matrix.h"
#include "base/product.h"
#include "base/workspace.h"
#include "cells/loop.h"
#include "updates/update.h"

namespace compressproj {

struct Labelled {
  Size rows, classes;
  const float* logits;
  const std::int32_t* labels;  // The caller has checked that they are in [0, classes).
};

// A convolution's input x is [batch][positions][channels]. The inputs of its matrix are a patch,
// as [taps][channels]. A *tap* is one place in a patch.
struct Patches {
  Size batch, positions, channels, patches, taps;
  const std::int32_t* places;  // [patches][taps]: a position, or a negative number for padding.
};

// An *engine* is the kernels as they are compiled for one instruction set. A matrix must have
// passed Matrix::Check. The faults that it leaves to the kernels throw std::invalid_argument.
struct Engine {
  std::unique_ptr<const Product> (*prepare)(Workspace&, const Matrix&, const Usage&);
  // dvalues = xᵀ dy, where the matrix keeps weights. Under a mask it is 0, or with `kept_only`
  // anything.
  void (*weight_gradient)(Workspace&, const Matrix&, Size rows, In x, In dy, float* dvalues,
                          bool kept_only);
  void (*forward)(Workspace&, const Loop&, const LoopForward&);
  void (*backward)(Workspace&, const Loop&, const LoopBackward&);
  void (*cross_entropy)(Workspace&, const Labelled&, float* losses, float* scales);
  void (*cross_entropy_gradient)(Workspace&, const Labelled&, const float* scales,
                                 const float* dlosses, float* dlogits);
  // These two take a sparse matrix, and ids that the caller has checked.
  void (*look_up)(Workspace&, const Matrix&, Size count, const std::int32_t* ids, Out rows);
  void (*look_up_gradient)(Workspace&, const Matrix&, Size count, const std::int32_t* ids, In drows,
                           float* dvalues);
  // From x to y[batch][patches][outputs], or if transposed from dy to dx.
  void (*convolve)(Workspace&, const Matrix&, const Patches&, bool transposed, const float* from,
                   float* to);
  void (*convolve_gradient)(Workspace&, const Matrix&, const Patches&, const float* x,
                            const float* dy, float* dvalues);
  // These two take a dense or a masked matrix, and touch only the weights that it keeps.
  void (*update)(Workspace&, const Matrix& gradient, const Update&);
  float (*squared_norm)(Workspace&, const Matrix&);
};

// Throws std::invalid_argument if this processor does not run the instruction set.
const Engine& EngineFor(InstructionSet instruction_set);

}  // namespace compressproj
