// Reads dense and block-diagonal weights where they lie, under a mask if there is one.
#pragma once

#include "base/matrix.h"
#include "base/vec.h"
#include "base/workspace.h"

namespace compressproj::COMPRESSPROJ_ISA {

class DenseWeights {
 public:
  DenseWeights(Workspace& workspace, const Matrix& matrix)
      : blocks(matrix.blocks),
        inputs(matrix.inputs / blocks),
        outputs(matrix.outputs / blocks),
        values_(matrix.values),
        height_(matrix.height),
        mask_stride_(outputs / 8 + 16) {
    if (matrix.kind != Kind::kMasked) return;
    mask_ = workspace.Allocate<std::uint8_t>(matrix.grid_rows() * mask_stride_);
    const Spans spans = Spans::OfAtMost(matrix.grid_rows(), 32);
    workspace.team.For(spans.count, [&](Size span, int) {
      for (Size row = spans.begin(span); row < spans.begin(span + 1); ++row) Expand(matrix, row);
    });
  }

  struct Row {
    const float* values;
    const std::uint8_t* mask;

    Vec Masked(Vec v, Size column) const {
      return mask ? Keep(v, Load<std::uint32_t>(mask + column / 8) >> column % 8) : v;
    }
    Vec Read(Size column, Size count) const { return Masked(Load(values + column, count), column); }
  };

  Row row(Size block, Size input) const {
    const std::uint8_t* mask = mask_ ? mask_ + input / height_ * mask_stride_ : nullptr;
    return {values_ + (block * inputs + input) * outputs, mask};
  }

  const Size blocks, inputs, outputs;  // The last two are those of one diagonal block.

 private:
  // Turns a row of the mask, with one bit for each block, into one bit for each output.
  void Expand(const Matrix& matrix, Size row) {
    const auto* words = reinterpret_cast<const std::uint32_t*>(matrix.index) + row * matrix.words();
    std::uint8_t* bytes = mask_ + row * mask_stride_;
    std::fill_n(bytes, mask_stride_, 0);
    if (matrix.width == 1) {
      std::memcpy(bytes, words, 4 * matrix.words());
      return;
    }
    const Size units = matrix.units(), width = matrix.width, columns = matrix.grid_columns();
    const Size group_columns = matrix.group_columns();
    Size group = 0;
    for (Size first = 0; first < columns; first += 32) {
      // Neighbouring blocks that are kept, and lie in one group, are set together.
      for (std::uint64_t bits = words[first / 32]; bits;) {
        const Size lowest = __builtin_ctzll(bits), column = first + lowest;
        if (column >= columns) return;
        while (column >= (group + 1) * group_columns) ++group;
        const Size within = column - group * group_columns, unit = within * width;
        const Size run = std::min<Size>(__builtin_ctzll(~(bits >> lowest)), group_columns - within);
        SetBits(bytes, group * units + unit, std::min(run * width, units - unit));
        bits &= ~std::uint64_t{0} << (lowest + run);
      }
    }
  }

  static void SetBits(std::uint8_t* bytes, Size first, Size count) {
    for (const Size end = first + count; first < end; first += count) {
      count = std::min(end - first, 32 - first % 32);
      std::uint8_t* place = bytes + first / 32 * 4;
      const std::uint32_t word = Load<std::uint32_t>(place) | ~0u >> (32 - count) << first % 32;
      std::memcpy(place, &word, 4);
    }
  }

  const float* values_;
  std::uint8_t* mask_ = nullptr;
  const Size height_, mask_stride_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
