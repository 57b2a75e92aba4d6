// The table of the cells. A *half* is a product with the recurrent matrix, and then some work on
// each unit. Most steps are one half. The reset-first GRU needs two, because its second product
// reads a gate that comes from the first.
#pragma once

#include "cells/elman.h"
#include "cells/gru.h"
#include "cells/lstm.h"

namespace compressproj::COMPRESSPROJ_ISA {

struct Half {
  void (*step)(const Loop&, StepRow, Size, Size);
  void (*gradient)(const Loop&, GradientRow, Size, Size);
};

// The rows are in the order of CellKind.
constexpr Half kHalves[][2] = {
    {{ElmanStep, ElmanGradient}},
    {{LstmStep<false>, LstmGradient<false>}},
    {{LstmStep<true>, LstmGradient<true>}},
    {{GruStep, GruGradient}},
    {{GruGates, GruGatesGradient}, {GruCandidate, GruCandidateGradient}},
};

}  // namespace compressproj::COMPRESSPROJ_ISA
