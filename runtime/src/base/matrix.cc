#include "base/matrix.h"

#include <algorithm>

#include "base/require.h"

namespace compressproj {
namespace {

Layout LayoutAt(const std::vector<Size>& fields, Size place) {
  const Size first = place * Layout::kFields;
  Require(first + Layout::kFields <= static_cast<Size>(fields.size()),
          "A layout has seven fields.");
  return Layout::Parse({fields.begin() + first, fields.begin() + first + Layout::kFields});
}

// The number of values follows from the layout for every kind but kSparse and kChain.
Size ValueCount(const Layout& layout) {
  if (layout.kind == Kind::kPermutation) return 0;
  if (layout.kind != Kind::kShared) return layout.inputs * layout.outputs / layout.blocks;
  return layout.inputs / layout.copies() * (layout.outputs / layout.copies());
}

bool IsPermutation(const std::int32_t* index, Size count) {
  std::vector<bool> seen(count);
  for (Size i = 0; i < count; ++i) {
    if (index[i] < 0 || index[i] >= count || seen[index[i]]) return false;
    seen[index[i]] = true;
  }
  return true;
}

}  // namespace

Layout Layout::Parse(const std::vector<Size>& fields) {
  Require(fields.size() == kFields, "A layout has seven fields.");
  Require(fields[0] >= 0 && fields[0] <= static_cast<Size>(Kind::kChain), "Unknown layout.");
  for (int i = 1; i < kFields; ++i) {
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
  if (layout.kind == Kind::kChain) return layout;
  if (layout.kind == Kind::kShared || layout.kind == Kind::kPermutation) {
    Require(layout.inputs % layout.copies() == 0 && layout.outputs % layout.copies() == 0,
            "The runs and the stride must divide the inputs and the outputs.");
    Require(layout.kind == Kind::kShared || layout.inputs == layout.outputs,
            "A permutation has as many outputs as inputs.");
    return layout;
  }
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
    Require(value_count == ValueCount(*this), "The weights do not fit the matrix's sizes.");
    Require(kind != Kind::kMasked || index_count == grid_rows() * words(),
            "The mask does not fit the matrix's sizes.");
    Require(kind != Kind::kPermutation ||
                (index_count == outputs / width && IsPermutation(index, index_count)),
            "A permutation must name each span of its inputs once.");
    return;
  }
  Require(value_count % (height * width) == 0 && value_count / (height * width) == index_count,
          "A sparse matrix needs one row index for each block of values.");
  Require(start_count == grid_columns() + 1 && starts[0] == 0 &&
              starts[start_count - 1] == index_count &&
              std::is_sorted(starts, starts + start_count),
          "The column starts of a sparse matrix must rise from 0 to its number of blocks.");
}

ParsedMatrix::ParsedMatrix(const std::vector<Size>& fields, const Arrays& arrays)
    : Matrix{LayoutAt(fields, 0), arrays.values, arrays.index, arrays.starts, arrays.value_count} {
  const Size count = kind == Kind::kChain ? blocks : 0;
  Require(static_cast<Size>(fields.size()) == (1 + count) * kFields, "A layout has seven fields.");
  if (count == 0) {
    Check(arrays.index_count, arrays.start_count);
    return;
  }
  Size features = inputs, values_used = 0, indices_used = 0;
  for (Size place = 1; place <= count; ++place) {
    const Layout layout = LayoutAt(fields, place);
    const bool permutation = layout.kind == Kind::kPermutation;
    Require(permutation || layout.kind == Kind::kDiagonal || layout.kind == Kind::kShared,
            "A stage is block-diagonal, shared or a permutation.");
    const Size own_values = ValueCount(layout);
    const Size own_indices = permutation ? layout.outputs / layout.width : 0;
    Require(layout.inputs == features && own_values <= value_count - values_used &&
                own_indices <= arrays.index_count - indices_used,
            "A stage does not fit its chain.");
    stages_.push_back({layout, values + values_used, index + indices_used, nullptr, own_values});
    stages_.back().Check(own_indices, 0);
    features = layout.outputs, values_used += own_values, indices_used += own_indices;
  }
  Require(features == outputs && values_used == value_count && indices_used == arrays.index_count,
          "The stages do not fill their chain.");
  stages = stages_.data();
}

}  // namespace compressproj
