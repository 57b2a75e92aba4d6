// Chooses among the builds of engine.cc.
#include "base/require.h"
#include "engine/engine.h"

namespace compressproj {

namespace portable {
extern const Engine kEngine;
}
namespace avx2 {
extern const Engine kEngine;
}
namespace avx512 {
extern const Engine kEngine;
}

const Engine& EngineFor(InstructionSet instruction_set) {
  Require(instruction_set <= BestInstructionSet(), "This processor lacks the instruction set.");
#if defined(__x86_64__)
  if (instruction_set == InstructionSet::kAvx512) return avx512::kEngine;
  if (instruction_set == InstructionSet::kAvx2) return avx2::kEngine;
#endif
  return portable::kEngine;
}

}  // namespace compressproj
