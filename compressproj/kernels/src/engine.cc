// Compiled once for each instruction set, into the namespace that COMPRESSPROJ_ISA names.
#include "engine.h"

#include "cross_entropy.h"
#include "loops.h"
#include "products.h"

namespace compressproj::COMPRESSPROJ_ISA {
namespace {

void RunForward(Workspace& workspace, const Loop& loop, const LoopForward& io) {
  Forward(workspace, loop, io).Run();
}

void RunBackward(Workspace& workspace, const Loop& loop, const LoopBackward& io) {
  Backward(workspace, loop, io).Run();
}

}  // namespace

const Engine kEngine = {Multiply,    WeightGradient, RunForward,
                        RunBackward, CrossEntropy,   CrossEntropyGradient};

}  // namespace compressproj::COMPRESSPROJ_ISA
