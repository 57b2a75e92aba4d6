// This file is compiled once for each instruction set, and holds all the kernels. It must need no
// static initialiser, since that would run on every processor.
#include "engine/engine.h"

#include "engine/backward.h"
#include "engine/choice.h"
#include "engine/convolution.h"
#include "engine/cross_entropy.h"
#include "engine/forward.h"
#include "sparse/lookup.h"
#include "updates/kept.h"

namespace compressproj::COMPRESSPROJ_ISA {
namespace {

void RunForward(Workspace& workspace, const Loop& loop, const LoopForward& io) {
  Forward(workspace, loop, io).Run();
}

void RunBackward(Workspace& workspace, const Loop& loop, const LoopBackward& io) {
  Backward(workspace, loop, io).Run();
}

}  // namespace

extern constexpr Engine kEngine = {PrepareProduct, WeightGradient,       RunForward, RunBackward,
                                   CrossEntropy,   CrossEntropyGradient, LookUp,     LookUpGradient,
                                   Convolve,       ConvolveGradient,     UpdateKept, SquaredNorm};

}  // namespace compressproj::COMPRESSPROJ_ISA
