// The library's entry: it registers the ops as it loads, and has the functions that Python calls.
// Each op checks its tensors, and hands plain arrays to the engine of runtime/src.
#include "convolution_ops.h"
#include "cross_entropy_ops.h"
#include "lookup_ops.h"
#include "loop_ops.h"
#include "product_ops.h"
#include "update_ops.h"

namespace compressproj {
namespace {

// Returns what went wrong, if anything did.
std::string RegisterOps() try {
  RegisterOp<ProductOp>();
  RegisterOp<WeightGradientOp>();
  RegisterOp<LoopOp<1>>();
  RegisterOp<LoopOp<2>>();
  RegisterOp<LoopGradientOp<1>>();
  RegisterOp<LoopGradientOp<2>>();
  RegisterOp<LookupOp>();
  RegisterOp<LookupGradientOp>();
  RegisterOp<ConvolutionOp>();
  RegisterOp<ConvolutionGradientOp>();
  RegisterOp<UpdateOp>();
  RegisterOp<SquaredNormOp>();
  RegisterOp<CrossEntropyOp>();
  RegisterOp<CrossEntropyGradientOp>();
  return "";
} catch (const std::exception& error) {
  return error.what();
}

const std::string kProblem = RegisterOps();

bool Runs(int instruction_set) {
  return instruction_set >= 0 && instruction_set <= static_cast<int>(BestInstructionSet());
}

}  // namespace

extern "C" {

[[gnu::visibility("default")]] const char* compressproj_problem() { return kProblem.c_str(); }

// Returns the name of an instruction set, or null if this processor does not run it.
[[gnu::visibility("default")]] const char* compressproj_instruction_set(int number) {
  return Runs(number) ? kInstructionSetNames[number] : nullptr;
}

// Given an instruction set that this processor does not run, the ops fail from then on.
[[gnu::visibility("default")]] void compressproj_configure(int instruction_set, int threads) {
  settings.engine =
      Runs(instruction_set) ? &EngineFor(static_cast<InstructionSet>(instruction_set)) : nullptr;
  settings.threads = threads;
}

// Returns whether this TensorFlow lets an op write into a variable.
[[gnu::visibility("default")]] int compressproj_can_update() try {
  TfVariables();
  return 1;
} catch (const std::exception&) {
  return 0;
}

[[gnu::visibility("default")]] void compressproj_poison(int byte) { settings.poison = byte; }

}  // extern "C"

}  // namespace compressproj
