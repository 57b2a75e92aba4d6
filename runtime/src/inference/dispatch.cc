// Chooses among the builds of kernels.cc.
#include "base/require.h"
#include "inference/kernels.h"

namespace compressproj {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

const Kernels& KernelsFor(InstructionSet instruction_set) {
  Require(instruction_set <= BestInstructionSet(), "This processor lacks the instruction set.");
#if defined(__x86_64__)
  if (instruction_set == InstructionSet::kAvx512) return avx512::kKernels;
  if (instruction_set == InstructionSet::kAvx2) return avx2::kKernels;
#endif
  return portable::kKernels;
}

}  // namespace compressproj
