// A matrix on its way from the file to a kernel.
#pragma once

#include <vector>

#include "base/matrix.h"
#include "model/memory.h"
#include "model/reader.h"

namespace compressproj {

// A matrix as it lies in the file. Only its layout and the lengths of its arrays are checked.
struct StoredMatrix : Layout {
  static StoredMatrix Read(Reader& reader);

  // One for each input if `scales_inputs`, and else one for each output.
  std::vector<float> Scales(ModelMemory& memory) const;

  bool int8() const { return floats.as_bytes; }

  StoredNumbers counts{}, gaps{};  // Of a sparse matrix.
  StoredFloats scales{};           // Of int8 or a codebook: one, or one for each output or input.
  bool scales_inputs = false;
  StoredFloats floats{};  // The values, or else the codebook.
  StoredNumbers codes{};
  Size entry = 0;  // The floats in one entry of the codebook, or 0 without one.
  Size file_bytes = 0;
};

// A kDiagonal or kSparse matrix that owns its arrays, all of which are checked. The values of an
// int8 matrix are its whole numbers, without their scales.
struct Weights : Layout {
  static Weights Of(const StoredMatrix& stored, ModelMemory& memory);

  // It points into these arrays.
  Matrix View() const {
    return {*this, values.data(), index.data(), starts.data(), Size(values.size())};
  }

  // Needs a matrix of one group.
  Weights Transposed(ModelMemory& memory) const;

  // Whether the dense kernel, with the zeros written out, would multiply one row sooner.
  bool FasterInFull() const;
  Weights InFull(ModelMemory& memory) const;

  std::vector<float> values{};
  std::vector<std::int32_t> index{}, starts{};
};

}  // namespace compressproj
