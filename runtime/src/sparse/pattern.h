// The *pattern* of a sparse or a masked matrix says where its kept weights are, in the form that
// the sparse kernels walk.
//
// An *entry* is one row of a kept block: `width` weights that multiply one input. Entries are
// numbered down each grid column in turn, and their weights are stored as [entry][width].
// A *strip* is a few neighbouring outputs that have the same entries, because they lie in one grid
// column. A *panel* is up to kPanel neighbouring outputs of one group, and so one or more strips.
// A strip that fills its panel is *wide*, and any other is *narrow*. With blocks of 1 × 4:
//
//              |<------------- panel ------------->|
//              | strip  | strip  | strip  | strip  |
//     input 0  |  aaaa  |        |        |  eeee  |     weights  aaaa bbbb cccc dddd eeee
//     input 1  |        |  cccc  |        |        |     rows     0    2    1    2    0
//     input 2  |  bbbb  |  dddd  |        |        |
#pragma once

#include <atomic>
#include <numeric>

#include "base/require.h"
#include "base/tiles.h"
#include "sparse/mask_columns.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kPanel = 16;

// Entry k of a strip multiplies the input rows[k] by the weights at offset + k * stride.
struct Strip {
  const std::int32_t* rows;
  Size count, offset, stride;
};

struct Panel {
  Size feature, count;
  Size column, within;  // The grid column of the first output, and that output's place in it.
};

// Returns the width of the widest strip that never straddles two blocks.
inline Size StripWidth(Size block_width) {
  return block_width % kPanel == 0 ? kPanel : std::gcd(block_width, Size{4});
}

// Calls f(strip width), as a constant.
template <typename F>
inline void WithStripWidth(Size block_width, const F& f) {
  const Size width = StripWidth(block_width);
  if (width == kPanel) return f(std::integral_constant<int, kPanel>{});
  if (width == 4) return f(std::integral_constant<int, 4>{});
  if (width == 2) return f(std::integral_constant<int, 2>{});
  f(std::integral_constant<int, 1>{});
}

// The last row of blocks may have entries past the last input, so a row of x
// must be padded with zeros to `inputs()`.
class Pattern {
 public:
  // With `check_later`, the caller asks Inside of each strip before it reads the strip's inputs.
  Pattern(Workspace& workspace, const Matrix& matrix, bool check_later = false)
      : matrix(matrix), units_(matrix.units()) {
    if (matrix.kind == Kind::kMasked) {
      const MaskColumns columns = ListMask(workspace, matrix);
      starts_ = columns.starts, rows_ = columns.rows;
    } else {
      starts_ = matrix.starts, rows_ = matrix.index;
      if (!check_later) CheckRows(workspace.team);
    }
    if (matrix.height > 1) ExpandRows(workspace);
    ListPanels(workspace);
  }

  Size inputs() const { return RoundUp(matrix.grid_rows() * matrix.height, kLanes); }
  Size first_entry(Size column) const { return starts_[column] * matrix.height; }
  Size entries() const { return first_entry(matrix.grid_columns()); }
  Size panels() const { return matrix.groups * CeilDiv(units_, kPanel); }

  // Panels are numbered through the groups first, so that a thread's share is all the gates of some
  // units. An empty panel follows the last, for the kernels that prefetch.
  const Panel& panel(Size index) const { return panels_[index]; }

  // Returns the strip that begins at output `j` of the panel.
  Strip strip(const Panel& panel, Size j) const {
    const std::uint32_t unit = panel.within + j, width = matrix.width;
    const std::uint32_t step = width == 1 ? unit : unit < width ? 0 : unit / width;
    const Size column = panel.column + step;
    const Size first = first_entry(column), last = first_entry(column + 1);
    return {rows_ + first, last - first, first * width + unit - step * width, width};
  }

  // Returns the entries of one column of the grid.
  Strip column(Size index) const { return strip({0, 0, index, 0}, 0); }

  bool Inside(const std::int32_t* rows, Size count) const {
    std::uint32_t largest = 0;
    for (Size k = 0; k < count; ++k) largest = std::max<std::uint32_t>(largest, rows[k]);
    return largest < matrix.grid_rows();
  }

  static void RequireInside(bool inside) {
    Require(inside, "A row index of a sparse matrix lies outside it.");
  }

  const Matrix matrix;

 private:
  void CheckRows(Team& team) const {
    std::atomic<bool> inside{true};
    const Spans spans = Spans::OfAtMost(starts_[matrix.grid_columns()], 32768);
    team.For(spans.count, [&](Size span, int) {
      if (!Inside(rows_ + spans.begin(span), spans.size(span))) inside = false;
    });
    RequireInside(inside);
  }

  void ListPanels(Workspace& workspace) {
    Panel* next = panels_ = workspace.Allocate<Panel>(panels() + 1);
    for (Size unit = 0; unit < units_; unit += kPanel) {
      const Size column = unit / matrix.width, count = std::min(kPanel, units_ - unit);
      for (Size group = 0; group < matrix.groups; ++group) {
        *next++ = {group * units_ + unit, count, group * group_columns_ + column,
                   unit - column * matrix.width};
      }
    }
    *next = {};
  }

  // Turns the grid row of each block into the input of each of its entries.
  void ExpandRows(Workspace& workspace) {
    auto* rows = workspace.Allocate<std::int32_t>(entries());
    const Size height = matrix.height, blocks = entries() / height;
    for (Size k = 0; k < blocks; ++k) {
      std::iota(rows + k * height, rows + (k + 1) * height, rows_[k] * height);
    }
    rows_ = rows;
  }

  const Size units_, group_columns_ = matrix.group_columns();
  const std::int32_t *starts_, *rows_;
  Panel* panels_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
