// All that the kernels offer, over plain arrays. This is the one header that a caller includes.
#pragma once

#include <memory>

#include "base/instruction_set.h"
#include "base/matrix.h"
#include "base/product.h"
#include "base/workspace.h"
#include "cells/loop.h"

namespace compressproj {

struct Labelled {
  Size rows, classes;
  const float* logits;
  const std::int32_t* labels;  // The caller has checked that they are in [0, classes).
};

// An *engine* is the kernels as they are compiled for one instruction set. A matrix must have
// passed Matrix::Check. The faults that it leaves to the kernels throw std::invalid_argument.
struct Engine {
  std::unique_ptr<const Product> (*prepare)(Workspace&, const Matrix&, const Usage&);
  // dvalues = xᵀ dy, where the matrix keeps weights.
  void (*weight_gradient)(Workspace&, const Matrix&, Size rows, In x, In dy, float* dvalues);
  void (*forward)(Workspace&, const Loop&, const LoopForward&);
  void (*backward)(Workspace&, const Loop&, const LoopBackward&);
  void (*cross_entropy)(Workspace&, const Labelled&, float* losses, float* scales);
  void (*cross_entropy_gradient)(Workspace&, const Labelled&, const float* scales,
                                 const float* dlosses, float* dlogits);
};

// Throws std::invalid_argument if this processor does not run the instruction set.
const Engine& EngineFor(InstructionSet instruction_set);

}  // namespace compressproj
