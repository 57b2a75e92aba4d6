// This file is compiled once for each instruction set. It must need no static initialiser, since
// that would run on every processor.
#include "inference/kernels.h"

#include "inference/attention.h"
#include "inference/cells.h"
#include "inference/fourier.h"
#include "inference/frames.h"
#include "inference/functions.h"
#include "inference/products.h"
#include "inference/statistics.h"

namespace compressproj::COMPRESSPROJ_ISA {

extern constexpr Kernels kKernels = {
    PrepareForInference, MapUnary,        MapBinary, Reduce,        Accumulate,
    Normalize,           Softmax,         AddTaps,   Attend,        InferElman,
    InferLstm<false>,    InferLstm<true>, InferGru,  InferGruReset, InferGruAfterReset,
    MultiplySmall,       Rotate,          kLanes,    kFloatWindow,  MoveFeatures,
    ApplyStencil,
};

}  // namespace compressproj::COMPRESSPROJ_ISA
