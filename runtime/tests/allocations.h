// Replaces operator new in the one file of a test that includes it, to count `allocations`.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace {

std::atomic<long> allocations{0};

#if defined(_WIN32)
void* Obtain(std::size_t bytes, std::size_t alignment) { return _aligned_malloc(bytes, alignment); }
void Release(void* memory) { _aligned_free(memory); }
#else
void* Obtain(std::size_t bytes, std::size_t alignment) {
  void* memory;
  return posix_memalign(&memory, alignment, bytes) == 0 ? memory : nullptr;
}
void Release(void* memory) { std::free(memory); }
#endif

void* Counted(std::size_t bytes, std::size_t alignment) {
  ++allocations;
  void* const memory = Obtain(bytes ? bytes : 1, alignment);
  if (!memory) throw std::bad_alloc();
  return memory;
}

}  // namespace

// A run is handed no arena, so only these could give it memory. The array forms call them too.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  return Counted(bytes, alignof(std::max_align_t));
}
[[gnu::noinline]] void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return Counted(bytes, static_cast<std::size_t>(alignment));
}
// This form calls the first too, except under AddressSanitizer, which has its own.
[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  return Counted(bytes, alignof(std::max_align_t));
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { Release(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t) noexcept { Release(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::align_val_t) noexcept { Release(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t, std::align_val_t) noexcept {
  Release(memory);
}
