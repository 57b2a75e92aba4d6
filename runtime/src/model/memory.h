// Memory that begins on a cache line.
#pragma once

#include <memory>
#include <new>
#include <vector>

#include "base/workspace.h"

namespace compressproj {

struct FreeAligned {
  void operator()(void* memory) const;

  void* mapping = nullptr;  // The memory lies in this mapping, or else in the heap.
  std::size_t mapped_bytes = 0;
};

using AlignedMemory = std::unique_ptr<void, FreeAligned>;

// Throws bad_alloc for more bytes than an array can have. In WebAssembly, that is 2 GB.
std::size_t Addressable(Size bytes);

AlignedMemory AllocateAligned(Size bytes);

// Holds what a model keeps. A few bytes of a file can declare any size, so the loader has an
// *allowance* in proportion to the file, and asks here before it takes memory.
class ModelMemory final : public Arena {
 public:
  explicit ModelMemory(Size file_bytes);

  void* AllocateBytes(Size bytes) override;

  // Takes from the allowance for memory that the caller allocates.
  void Charge(double bytes);

  template <typename T>
  std::vector<T> Zeros(Size count) {
    Charge(1.0 * count * sizeof(T));
    return std::vector<T>(count);
  }

 private:
  double allowance_;
  const bool shares_pages_;
  std::vector<AlignedMemory> held_;
  char* page_ = nullptr;
  Size page_used_ = 0;
};

}  // namespace compressproj
