#include "model/memory.h"

#include <new>
#include <utility>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "model/fault.h"

namespace compressproj {
namespace {

constexpr Size kLineBytes = kLine * sizeof(float), kHugePage = 2 << 20;

// The arrays of a file of this size share huge pages. Those fill a cache evenly. Small pages lie
// anywhere, and so evict each other long before the cache is full.
constexpr Size kLargeFile = 200'000;

// A codebook with one-bit codes for 16 weights grows 512-fold, and is then packed once more.
constexpr double kBasicAllowance = 64 << 20, kAllowancePerByte = 1024;

}  // namespace

void FreeAligned::operator()(void* memory) const {
#if defined(__linux__)
  if (mapping) return void(munmap(mapping, mapped_bytes));
#endif
  ::operator delete(memory, std::align_val_t{kLineBytes});
}

std::size_t Addressable(Size bytes) {
  if (bytes >= PTRDIFF_MAX) throw std::bad_alloc();
  return bytes;
}

AlignedMemory AllocateAligned(Size bytes) {
#if defined(__linux__)
  // With small pages, a pass over large weights spends much of its time translating addresses. The
  // heap may already have small ones, so huge pages take a mapping of their own.
  if (bytes >= kHugePage) {
    std::size_t room = bytes + kHugePage;
    void* start = mmap(nullptr, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    const FreeAligned free{start, room};
    madvise(std::align(kHugePage, bytes, start, room), bytes / kHugePage * kHugePage,
            MADV_HUGEPAGE);
    return {start, free};
  }
#endif
  return {::operator new(Addressable(bytes), std::align_val_t{kLineBytes}), {}};
}

ModelMemory::ModelMemory(Size file_bytes)
    : allowance_(kBasicAllowance + kAllowancePerByte * file_bytes),
      shares_pages_(file_bytes >= kLargeFile) {}

void* ModelMemory::AllocateBytes(Size bytes) {
  Charge(bytes);
  if (!shares_pages_ || bytes >= kHugePage) return held_.emplace_back(AllocateAligned(bytes)).get();
  bytes = RoundUp(bytes, kLineBytes);
  if (!page_ || bytes > kHugePage - page_used_) {
    page_ = static_cast<char*>(held_.emplace_back(AllocateAligned(kHugePage)).get());
    page_used_ = 0;
  }
  return page_ + std::exchange(page_used_, page_used_ + bytes);
}

void ModelMemory::Charge(double bytes) {
  allowance_ -= bytes;
  CheckFile(allowance_ >= 0, "its sizes ask for more than 64 MB plus 1,024 times its own length");
  Addressable(bytes);  // The caller will hold the size in a size_t.
}

}  // namespace compressproj
