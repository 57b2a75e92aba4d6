// What an operation reads itself from.
#pragma once

#include <memory>

#include "model/matrices.h"
#include "model/operation.h"

namespace compressproj {

// The reader stands at the operation's own fields. `inputs` are the types of the values it reads.
struct Loader {
  Reader& reader;
  const Kernels& kernels;
  ModelMemory& memory;
  Matrices& matrices;
  std::vector<ValueType> inputs;

  void ExpectInputs(Size count) const {
    CheckFile(Size(inputs.size()) == count, "an operation has the wrong number of inputs");
  }

  ValueType OnlyInput() const {
    ExpectInputs(1);
    return inputs[0];
  }

  ValueType OnlySequence() const {
    CheckFile(OnlyInput().sequence, "an operation over time reads something that is no sequence");
    return inputs[0];
  }

  // How many runs of `size` features make up a row of the first input.
  Size Runs(Size size) const {
    CheckFile(inputs[0].width % size == 0, "an operation does not fit the width of its input");
    return inputs[0].width / size;
  }

  const float* Keep(StoredFloats stored) {
    auto* floats = static_cast<float*>(memory.AllocateBytes(stored.count * sizeof(float)));
    stored.CopyTo(floats);
    return floats;
  }

  // Reads `count` floats, or none, which gives null.
  const float* OptionalFloats(Size count) {
    const StoredFloats stored = reader.Floats();
    CheckFile(stored.count == count || stored.count == 0, "a vector does not fit its operation");
    return stored.count ? Keep(stored) : nullptr;
  }

  Function ReadFunction() {
    return {reader.OneOf<Unary>("function", kUnaryNames), reader.Float(), reader.Float()};
  }
};

// Loads an operation of one kind. The files in operations/ define these.
using Load = std::unique_ptr<Operation>(Loader&);

Load LoadConstant, LoadUnary, LoadBinary;
Load LoadGather, LoadAssemble, LoadConcatenate;
Load LoadNormalize, LoadSoftmax, LoadReduce;
Load LoadProduct, LoadStencil, LoadLookup;
Load LoadRfft, LoadIrfft;
Load LoadRecurrent, LoadNestedRecurrent;
Load LoadWindow, LoadDepthwise, LoadPool;
Load LoadPositions, LoadCumsum;
Load LoadAttention;
Load LoadPick, LoadSlice, LoadSpread, LoadJoin, LoadFlatten, LoadUnflatten;

}  // namespace compressproj
