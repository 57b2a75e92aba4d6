// Chooses among the builds of kernels.cc.
#include "base/instruction_set.h"
#include "int8/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace compressproj {

// clang-format off
namespace int8_portable { extern const Int8Kernels kKernels; }
namespace int8_avx2 { extern const Int8Kernels kKernels; }
namespace int8_avx_vnni { extern const Int8Kernels kKernels; }
namespace int8_avx512 { extern const Int8Kernels kKernels; }
namespace int8_avx512_vnni { extern const Int8Kernels kKernels; }
namespace int8_avx512_vbmi { extern const Int8Kernels kKernels; }
namespace int8_neon { extern const Int8Kernels kKernels; }
namespace int8_neon_dot { extern const Int8Kernels kKernels; }
namespace int8_simd128 { extern const Int8Kernels kKernels; }
// clang-format on

namespace {

#if defined(__x86_64__)
// Not every compiler's __builtin_cpu_supports knows this one.
bool HasAvxVnni() {
  unsigned eax = 0, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
}
#elif defined(__aarch64__) && defined(__linux__)
bool HasDotProduct() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && (defined(__APPLE__) || defined(__ARM_FEATURE_DOTPROD))
bool HasDotProduct() { return true; }
#elif defined(__aarch64__)
bool HasDotProduct() { return false; }
#endif

#if defined(__wasm__)
// An engine runs all of a module or none of it, so the plain kernels would only add to its size.
std::vector<const Int8Kernels*> Usable() { return {&int8_simd128::kKernels}; }
#else
std::vector<const Int8Kernels*> Usable() {
  std::vector<const Int8Kernels*> found{&int8_portable::kKernels};
#if defined(__x86_64__)
  const InstructionSet best = BestInstructionSet();
  if (best >= InstructionSet::kAvx2) {
    found.push_back(&int8_avx2::kKernels);
    if (HasAvxVnni()) found.push_back(&int8_avx_vnni::kKernels);
  }
  if (best < InstructionSet::kAvx512) return found;
  found.push_back(&int8_avx512::kKernels);
  if (!__builtin_cpu_supports("avx512vnni")) return found;
  found.push_back(&int8_avx512_vnni::kKernels);
  if (__builtin_cpu_supports("avx512vbmi")) found.push_back(&int8_avx512_vbmi::kKernels);
#elif defined(__aarch64__)
  found.push_back(&int8_neon::kKernels);
  if (HasDotProduct()) found.push_back(&int8_neon_dot::kKernels);
#endif
  return found;
}
#endif

}  // namespace

const std::vector<const Int8Kernels*>& UsableInt8Kernels() {
  static const std::vector<const Int8Kernels*> usable = Usable();
  return usable;
}

}  // namespace compressproj
