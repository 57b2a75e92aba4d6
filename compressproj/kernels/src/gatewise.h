// A recurrent product whose input is scaled anew for each gate, as under Keras' recurrent dropout.
#pragma once

#include <memory>
#include <vector>

#include "products.h"

namespace compressproj::COMPRESSPROJ_ISA {

// The columns of one gate, as a matrix of their own.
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

  const Size run = part.outputs / whole.blocks;  // the values of one input in one gate
  part.value_count = whole.inputs * run;
  float* values = workspace.Allocate<float>(part.value_count);
  const Runs shares{whole.inputs, workspace.team.size()};
  workspace.team.For(shares.count, [&](Size share, int) {
    for (Size i = shares.begin(share); i < shares.begin(share + 1); ++i) {
      Copy(whole.values + (i * whole.groups + gate) * run, run, values + i * run);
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

// Gate g of y is gate g of (x · scales[g]) W. `scales` is [gates][rows][inputs].
class GatewiseProduct final : public Product {
 public:
  GatewiseProduct(Workspace& workspace, const Matrix& matrix, bool transposed, Size rows,
                  Size calls, const float* scales)
      : transposed_(transposed),
        rows_(rows),
        inputs_(matrix.inputs),
        units_(matrix.units()),
        scales_(scales),
        scratch_{workspace.Allocate<float>(rows * inputs_), inputs_} {
    matrices_.reserve(matrix.groups);  // A product may keep a reference to its matrix.
    for (Size gate = 0; gate < matrix.groups; ++gate) {
      matrices_.push_back(GateOf(workspace, matrix, gate));
      gates_.push_back(MakeProduct(workspace, matrices_.back(), transposed, rows, calls));
    }
  }

  void Run(In x, Out y) override {
    for (Size gate = 0; gate < static_cast<Size>(gates_.size()); ++gate) {
      const In scale{scales_ + gate * rows_ * inputs_, inputs_};
      if (transposed_) {
        gates_[gate]->Run(x.At(0, gate * units_), scratch_);
        Scale(scratch_, scale, gate > 0, y);
      } else {
        Scale(x, scale, false, scratch_);
        gates_[gate]->Run(scratch_, y.At(0, gate * units_));
      }
    }
  }

 private:
  // to = from · scale, or with `add` that is added to it.
  void Scale(In from, In scale, bool add, Out to) const {
    for (Size r = 0; r < rows_; ++r) {
      ForVectors(0, inputs_, [&](Size u, auto n) {
        const Vec scaled = Load(from[r] + u, n) * Load(scale[r] + u, n);
        Store(to[r] + u, add ? Load(to[r] + u, n) + scaled : scaled, n);
      });
    }
  }

  const bool transposed_;
  const Size rows_, inputs_, units_;
  const float* const scales_;
  const Out scratch_;
  std::vector<Matrix> matrices_;
  std::vector<std::unique_ptr<Product>> gates_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
