// The instruction sets that the kernels are compiled for, and which of them this processor runs.
#pragma once

namespace compressproj {

// A processor that runs one of these runs those before it. flags.txt has their compiler flags.
enum class InstructionSet { kPortable, kAvx2, kAvx512 };

constexpr const char* kInstructionSetNames[] = {"portable", "avx2", "avx512"};

InstructionSet BestInstructionSet();

}  // namespace compressproj
