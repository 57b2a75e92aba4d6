#include "base/matrix.h"

#include <algorithm>

#include "base/require.h"

namespace compressproj {

Layout Layout::Parse(const std::vector<Size>& fields) {
  Require(fields.size() == 7, "A layout has seven fields.");
  Require(fields[0] >= 0 && fields[0] <= static_cast<Size>(Kind::kMasked), "Unknown layout.");
  for (int i = 1; i < 7; ++i) {
    Require(fields[i] >= 1 && fields[i] <= Size{1} << 30, "A matrix's sizes must be 1 to 2^30.");
  }
  Layout layout{static_cast<Kind>(fields[0]),
                fields[1],
                fields[2],
                fields[3],
                fields[4],
                fields[5],
                fields[6]};
  Require(layout.outputs % layout.groups == 0, "The groups must divide the outputs.");
  Require(layout.inputs % layout.blocks == 0 && layout.units() % layout.blocks == 0,
          "The diagonal blocks must divide the inputs and each group's outputs.");
  Require(layout.kind == Kind::kDiagonal || layout.blocks == 1,
          "Only a block-diagonal matrix has diagonal blocks.");
  if (layout.kind == Kind::kMasked) {  // The grid stays the same, with less to pad.
    layout.height = std::min(layout.height, layout.inputs);
    layout.width = std::min(layout.width, layout.units());
  }
  return layout;
}

void Matrix::Check(Size index_count, Size start_count) const {
  if (kind != Kind::kSparse) {
    Require(value_count == inputs * outputs / blocks, "The weights do not fit the matrix's sizes.");
    Require(kind == Kind::kDiagonal || index_count == grid_rows() * words(),
            "The mask does not fit the matrix's sizes.");
    return;
  }
  Require(value_count % (height * width) == 0 && value_count / (height * width) == index_count,
          "A sparse matrix needs one row index for each block of values.");
  Require(start_count == grid_columns() + 1 && starts[0] == 0 &&
              starts[start_count - 1] == index_count &&
              std::is_sorted(starts, starts + start_count),
          "The column starts of a sparse matrix must rise from 0 to its number of blocks.");
}

}  // namespace compressproj
