// This file is compiled once for each line of flags.txt. It must need no static initialiser, since
// that would run on every processor.
#include "int8/kernels.h"

#include "int8/multiply.h"
#include "int8/quantize.h"

namespace compressproj::COMPRESSPROJ_ISA {
namespace {

constexpr int kDenseVectors = kRegisters == 32 || kHasSplitDot ? 4 : 2;
constexpr int kBlockVectors = kLine / kLanes;  // Blocks are best when they are 16 outputs wide.

template <Reach kReach, int V, int W = kByteDepth, bool kCoded = false>
constexpr Int8Kernel KernelOf(double cost) {
  using Kernel = PanelKernel<kReach, V, W, kCoded>;
  return {Kernel::kShape,  cost, Kernel::kSplits, Kernel::kFlips, kCoded, Kernel::kBundle,
          Kernel::Multiply};
}

// Shared places take one permute for all the vectors of a panel, and no memory to speak of.
// Their inputs are never split, so they lose more where those of neighbours are.
constexpr double SharedCost(Permutation own) {
  return (kSplitting.of_neighbours ? 1.7 : 1.2) + (own.cost - 2) / kBlockVectors;
}

}  // namespace

extern constexpr Int8Kernels kKernels = {
    COMPRESSPROJ_ISA_NAME,
    kLanes,
    kInputOffset,
    Quantize,
    {
        KernelOf<Reach::kAll, kDenseVectors>(1),
        KernelOf<Reach::kNeighbours, kBlockVectors>(1.15),
        KernelOf<Reach::kSharedPlaces, kBlockVectors, kNarrow.window>(SharedCost(kNarrow)),
        KernelOf<Reach::kSharedPlaces, kBlockVectors, kWide.window>(SharedCost(kWide)),
        KernelOf<Reach::kOwnPlaces, 1, kNarrow.window>(kNarrow.cost),
        KernelOf<Reach::kOwnPlaces, 1, kWide.window>(kWide.cost),
    },
    KernelOf<Reach::kAll, kRegisters == 32 ? 4 : 2, kByteDepth, true>(0.8),
    kFewestCodedWeights,
};

}  // namespace compressproj::COMPRESSPROJ_ISA
