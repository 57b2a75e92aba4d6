// Random matrices of each layout, and their plain twins.
#pragma once

#include "testing.h"

namespace compressproj::testing {

class RandomMatrix {
 public:
  // `density` is the share of the grid's blocks that is kept.
  RandomMatrix(const Layout& layout, double density, double limit = 1)
      : layout_(layout), full(layout.inputs * layout.outputs) {
    if (layout.kind == Kind::kDiagonal) {
      PlaceDiagonal();
    } else {
      PlaceBlocks(density);
    }
    values_ = Random(places.size(), limit);
    for (std::size_t i = 0; i < places.size(); ++i) {
      if (places[i] >= 0) full[places[i]] = values_[i];
      if (places[i] < 0 && layout.kind == Kind::kMasked) values_[i] = NAN;  // Nothing may read it.
    }
    matrix().Check(index_.size(), starts_.size());
  }

  Matrix matrix() const {
    return {layout_, values_.data(), index_.data(), starts_.data(),
            static_cast<Size>(values_.size())};
  }

  std::string name() const {
    const auto& [kind, inputs, outputs, groups, blocks, height, width] = layout_;
    std::string text = "layout";
    for (const Size field :
         {static_cast<Size>(kind), inputs, outputs, groups, blocks, height, width}) {
      text += " " + std::to_string(field);
    }
    return text;
  }

 private:
  void PlaceDiagonal() {
    const Size inputs = layout_.inputs / layout_.blocks, units = layout_.units() / layout_.blocks;
    for (Size i = 0; i < layout_.inputs; ++i) {
      for (Size group = 0; group < layout_.groups; ++group) {
        const Size first = i * layout_.outputs + group * layout_.units() + i / inputs * units;
        for (Size u = 0; u < units; ++u) places.push_back(first + u);
      }
    }
  }

  void PlaceBlocks(double density) {
    const bool masked = layout_.kind == Kind::kMasked;
    if (masked) {
      places.assign(full.size(), -1);
      index_.resize(layout_.grid_rows() * layout_.words());
    }
    starts_ = {0};
    for (Size column = 0; column < layout_.grid_columns(); ++column) {
      for (Size row = 0; row < layout_.grid_rows(); ++row) {
        if (Uniform() >= density) continue;
        if (masked) index_[row * layout_.words() + column / 32] |= 1u << column % 32;
        if (!masked) index_.push_back(row);
        for (Size k = 0; k < layout_.height * layout_.width; ++k) {
          const Size place = Place(row, column, k);
          if (!masked) places.push_back(place);
          if (masked && place >= 0) places[place] = place;
        }
      }
      starts_.push_back(index_.size());
    }
  }

  // Where weight k of a block lies in the full matrix, or -1 if it is past the edge.
  Size Place(Size row, Size column, Size k) const {
    const Size input = row * layout_.height + k / layout_.width;
    const Size unit = column % layout_.group_columns() * layout_.width + k % layout_.width;
    if (input >= layout_.inputs || unit >= layout_.units()) return -1;
    return input * layout_.outputs + column / layout_.group_columns() * layout_.units() + unit;
  }

  const Layout layout_;
  Floats values_;
  std::vector<std::int32_t> index_, starts_;

 public:
  Doubles full;              // The twin: all of the matrix, row by row.
  std::vector<Size> places;  // Where each value lies in `full`, or -1 if it is no kept weight.
};

// Checks a sum of products against the same in double precision. In floats, each of its terms may
// add one rounding of the sum of their magnitudes.
inline void CheckDot(float got, Size terms, const float* a, Size a_stride, const double* b,
                     Size b_stride, const char* what) {
  double sum = 0, magnitude = 0;
  for (Size k = 0; k < terms; ++k) {
    const double term = a[k * a_stride] * b[k * b_stride];
    sum += term, magnitude += std::abs(term);
  }
  CheckNear(got, sum, terms * kEpsilon * magnitude, what);
}

}  // namespace compressproj::testing
