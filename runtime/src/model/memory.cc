#include "model/memory.h"

#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "model/fault.h"

namespace compressproj {
namespace {

constexpr Size kLineBytes = kLine * sizeof(float), kHugePage = 2 << 20;

// A codebook with one-bit codes for 16 weights grows 512-fold, and is then packed once more.
constexpr double kBasicAllowance = 64 << 20, kAllowancePerByte = 1024;

}  // namespace

void FreeAligned::operator()(void* memory) const { ::operator delete(memory, alignment); }

AlignedMemory AllocateAligned(Size bytes) {
  const std::align_val_t alignment{std::size_t(bytes < kHugePage ? kLineBytes : kHugePage)};
  AlignedMemory memory(::operator new(bytes, alignment), {alignment});
#if defined(__linux__)
  // With small pages, a pass over large weights spends much of its time translating addresses.
  if (bytes >= kHugePage) madvise(memory.get(), bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return memory;
}

ModelMemory::ModelMemory(Size file_bytes)
    : allowance_(kBasicAllowance + kAllowancePerByte * file_bytes) {}

void* ModelMemory::AllocateBytes(Size bytes) {
  Charge(bytes);
  held_.push_back(AllocateAligned(bytes));
  return held_.back().get();
}

void ModelMemory::Charge(double bytes) {
  allowance_ -= bytes;
  CheckFile(allowance_ >= 0, "its sizes ask for more than 64 MB plus 1,024 times its own length");
}

}  // namespace compressproj
