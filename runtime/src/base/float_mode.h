// The floating-point mode of a thread. The kernels flush denormals to zero, as TensorFlow does.
// All the threads of a team must agree on that, or a result would depend on which one computed it.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace compressproj {

// SetFloatMode returns the mode that it replaces.
#if defined(__x86_64__)
constexpr unsigned kFlushing = 0x9fc0;
inline unsigned SetFloatMode(unsigned mode) {
  const unsigned before = _mm_getcsr();
  _mm_setcsr(mode);
  return before;
}
#elif defined(__aarch64__)
constexpr unsigned kFlushing = 1u << 24;
inline unsigned SetFloatMode(unsigned mode) {
  std::uint64_t before;
  asm volatile("mrs %0, fpcr" : "=r"(before));
  asm volatile("msr fpcr, %0" : : "r"(std::uint64_t{mode}));
  return static_cast<unsigned>(before);
}
#else
constexpr unsigned kFlushing = 0;
inline unsigned SetFloatMode(unsigned) { return 0; }
#endif

}  // namespace compressproj
