#include "model/memory.h"

#include <new>

#include "model/fault.h"

namespace compressproj {
namespace {

constexpr std::align_val_t kAlignment{kLine * sizeof(float)};

// A codebook with one-bit codes for 16 weights grows 512-fold, and is then packed once more.
constexpr double kBasicAllowance = 64 << 20, kAllowancePerByte = 1024;

}  // namespace

void FreeAligned::operator()(void* memory) const { ::operator delete(memory, kAlignment); }

AlignedMemory AllocateAligned(Size bytes) {
  return AlignedMemory(::operator new(bytes, kAlignment));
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
