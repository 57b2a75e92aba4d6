// A recurrent product whose input is scaled anew for each gate, as under Keras' recurrent dropout.
#pragma once

#include <memory>
#include <vector>

#include "engine/choice.h"

namespace compressproj::COMPRESSPROJ_ISA {

// Returns the columns of one gate, as a matrix of their own.
inline Matrix GateOf(Workspace& workspace, const Matrix& whole, Size gate) {
  Matrix part = whole;
  part.outputs = whole.units();
  part.groups = 1;
  const Size columns = part.grid_columns(), first_column = gate * columns;
  if (whole.kind == Kind::kSparse) {  // Its blocks lie together; only their starts change.
    const Size first = whole.starts[first_column], block = whole.height * whole.width;
    auto* starts = workspace.Allocate<std::int32_t>(columns + 1);
    for (Size c = 0; c <= columns; ++c) starts[c] = whole.starts[first_column + c] - first;
    part.starts = starts;
    part.index += first;
    part.values += first * block;
    part.value_count = starts[columns] * block;
    return part;
  }

  const Size length = part.outputs / whole.blocks;  // The values of one input in one gate.
  part.value_count = whole.inputs * length;
  float* values = workspace.Allocate<float>(part.value_count);
  const Spans spans{whole.inputs, workspace.team.size()};
  workspace.team.For(spans.count, [&](Size task, int) {
    for (Size i = spans.begin(task); i < spans.begin(task + 1); ++i) {
      Copy(whole.values + (i * whole.groups + gate) * length, length, values + i * length);
    }
  });
  part.values = values;
  if (whole.kind != Kind::kMasked) return part;

  auto* mask = workspace.Allocate<std::int32_t>(part.grid_rows() * part.words());
  for (Size row = 0; row < part.grid_rows(); ++row) {
    const std::int32_t* words = whole.index + row * whole.words();
    for (Size c = 0; c < columns; c += 32) {
      const Size word = (first_column + c) / 32, count = std::min<Size>(32, columns - c);
      std::uint64_t bits = static_cast<std::uint32_t>(words[word]);
      if (word + 1 < whole.words()) bits |= static_cast<std::uint64_t>(words[word + 1]) << 32;
      bits = bits >> (first_column + c) % 32 & ((std::uint64_t{1} << count) - 1);
      mask[row * part.words() + c / 32] = static_cast<std::int32_t>(bits);
    }
  }
  part.index = mask;
  return part;
}

// Gate g of y is gate g of (x · scales[g]) W. `scales` is [gates][usage.rows][inputs], so a run
// takes no more rows than that.
class GatewiseProduct final : public Product {
 public:
  GatewiseProduct(Workspace& workspace, const Matrix& matrix, const Usage& usage,
                  const float* scales)
      : usage_(usage), inputs_(matrix.inputs), units_(matrix.units()), scales_(scales) {
    for (Size gate = 0; gate < matrix.groups; ++gate) {
      gates_.push_back(PrepareProduct(workspace, GateOf(workspace, matrix, gate), usage));
    }
  }

  // Scratch holds the rows on their way to or from a gate's product, and then that product's own.
  Size ScratchFloats(Size rows, int seats) const override {
    Size most = 0;
    for (const auto& gate : gates_) most = std::max(most, gate->ScratchFloats(rows, seats));
    return RowFloats(rows) + most;
  }

  void Run(Team& team, Size rows, In x, Out y, Scratch& scratch) const override {
    const Out between{scratch.floats, inputs_};
    const Scratch rest{scratch.floats + RowFloats(rows), scratch.backwards};
    for (Size gate = 0; gate < static_cast<Size>(gates_.size()); ++gate) {
      const In scale{scales_ + gate * usage_.rows * inputs_, inputs_};
      Scratch own = rest;  // Each gate turns from where it ended in the last run.
      if (usage_.transposed) {
        gates_[gate]->Run(team, rows, x.At(0, gate * units_), between, own);
        Scale(rows, between, scale, gate > 0, y);
      } else {
        Scale(rows, x, scale, false, between);
        gates_[gate]->Run(team, rows, between, y.At(0, gate * units_), own);
      }
      scratch.backwards = own.backwards;
    }
  }

 private:
  Size RowFloats(Size rows) const { return RoundUp(rows * inputs_, kLine); }

  // to = from · scale, or with `add` that is added to it.
  void Scale(Size rows, In from, In scale, bool add, Out to) const {
    for (Size r = 0; r < rows; ++r) {
      ForVectors(0, inputs_, [&](Size u, auto n) {
        const Vec scaled = Load(from[r] + u, n) * Load(scale[r] + u, n);
        Store(to[r] + u, add ? Load(to[r] + u, n) + scaled : scaled, n);
      });
    }
  }

  const Usage usage_;
  const Size inputs_, units_;
  const float* const scales_;
  std::vector<std::unique_ptr<const Product>> gates_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
