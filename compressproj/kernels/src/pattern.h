// The sparse matrix as the kernels walk it, derived from a sparse or a masked layout.
#pragma once

#include <atomic>
#include <numeric>

#include "engine.h"
#include "tiles.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kPanel = 16;
constexpr Size kSlab = 256;  // the most columns of a masked matrix that are walked together

// The entries that feed a few neighbouring outputs: entry k multiplies input rows[k] by the
// weights at offset + k * stride.
struct Strip {
  const std::int32_t* rows;
  Size count, offset, stride;
};

// Up to kPanel outputs of one group.
struct Panel {
  Size feature, count;
  Size column, within;  // the grid column of its first output, and that output's place in it
};

// The widest strip that never straddles two blocks.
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

// A block of height h is h entries of height 1. Entries past the last input exist, so an input
// vector must be padded with zeros to `inputs()`.
class Pattern {
 public:
  // With `check_later`, the caller asks Inside of each strip before it reads the strip's inputs.
  Pattern(Workspace& workspace, const Matrix& matrix, bool check_later = false)
      : matrix(matrix), team_(workspace.team), units_(matrix.units()) {
    if (matrix.kind == Kind::kMasked) {
      ListMask(workspace);
    } else {
      starts_ = matrix.starts, rows_ = matrix.index;
      if (!check_later) CheckRows();
    }
    if (matrix.height > 1) ExpandRows(workspace);
    ListPanels(workspace);
  }

  Size inputs() const { return RoundUp(matrix.grid_rows() * matrix.height, kLanes); }
  Size entries() const { return starts_[matrix.grid_columns()] * matrix.height; }
  Size panels() const { return matrix.groups * CeilDiv(units_, kPanel); }

  // Panels run through the groups first, so that a thread's share is all the gates of some units.
  // One more follows the last, for those who look ahead.
  const Panel& panel(Size index) const { return panels_[index]; }

  // The strip that begins at output `j` of the panel.
  Strip strip(const Panel& panel, Size j) const {
    const std::uint32_t unit = panel.within + j, width = matrix.width;
    const std::uint32_t step = width == 1 ? unit : unit < width ? 0 : unit / width;
    const Size column = panel.column + step;
    const Size first = starts_[column] * matrix.height, last = starts_[column + 1] * matrix.height;
    return {rows_ + first, last - first, first * width + unit - step * width, width};
  }

  // The entries of one column of the grid.
  Strip column(Size index) const { return strip({0, 0, index, 0}, 0); }

  bool Inside(const std::int32_t* rows, Size count) const {
    std::uint32_t largest = 0;
    for (Size k = 0; k < count; ++k) largest = std::max<std::uint32_t>(largest, rows[k]);
    return largest < matrix.grid_rows();
  }

  static void RequireInside(bool inside) {
    Require(inside, "A row index of a sparse matrix lies outside it.");
  }

  // The weights, as [entry][width].
  const float* Values(Workspace& workspace) const {
    if (matrix.kind == Kind::kSparse) return matrix.values;
    const Size width = matrix.width;
    float* values = workspace.Allocate<float>(entries() * width);
    const float* full = matrix.values;
    ForEachEntry(width < kLine ? full : nullptr, [=](Size offset, Size place, Size count) {
      if (width == 1) return void(values[offset] = count ? full[place] : 0);
      for (Size j = 0; j < width; j += kLanes) {
        Store(values + offset + j, Load(full + place + j, count - j), width - j);
      }
    });
    return values;
  }

  // Writes [entry][width] into a full matrix that is zero elsewhere.
  void Scatter(const float* values, float* full) const {
    const Runs runs = Runs::OfAtMost(matrix.inputs * matrix.outputs, kCacheFloats);
    team_.For(runs.count, [&](Size run, int) { Zero(full + runs.begin(run), runs.size(run)); });
    ForEachEntry(matrix.width < kLine ? full : nullptr, [=](Size offset, Size place, Size count) {
      if (count == 1) return void(full[place] = values[offset]);
      for (Size j = 0; j < count; j += kLanes) {
        Store(full + place + j, Load(values + offset + j, count - j), count - j);
      }
    });
  }

  const Matrix matrix;

 private:
  // Walks a masked matrix in slabs of columns, each row by row, which is how its memory runs.
  // Calls f(offset among the entries' weights, place in the matrix, weights that lie inside it).
  // The rows that come next are fetched from `ahead`, if it is given.
  template <typename F>
  void ForEachEntry(const float* ahead, const F& f) const {
    const Size width = matrix.width, words = matrix.words(), slab = width < 4 ? kSlab : kSlab / 4;
    team_.For(CeilDiv(matrix.grid_columns(), slab), [&](Size task, int) {
      const Size first = task * slab, columns = std::min(slab, matrix.grid_columns() - first);
      Size offsets[kSlab], features[kSlab + 1];
      for (Size c = 0; c <= columns; ++c) {
        const Size column = first + c;
        features[c] = column / group_columns_ * units_ + column % group_columns_ * width;
        if (c < columns) offsets[c] = starts_[column] * matrix.height * width;
      }
      for (Size row = 0, input = 0; row < matrix.grid_rows(); ++row) {
        const std::int32_t* mask = matrix.index + row * words + first / 32;
        for (Size i = 0; i < matrix.height; ++i, ++input) {
          const bool inside = input < matrix.inputs;
          const Size place = inside ? input * matrix.outputs : 0;
          for (Size j = features[0]; ahead && j < features[columns]; j += kLine) {
            Prefetch(ahead, place + 4 * matrix.outputs + j);
          }
          for (Size base = 0; base < columns; base += 64) {
            std::uint64_t bits = static_cast<std::uint32_t>(mask[base / 32]);
            if (columns - base > 32) bits |= static_cast<std::uint64_t>(mask[base / 32 + 1]) << 32;
            if (columns - base < 64) bits &= (std::uint64_t{1} << (columns - base)) - 1;
            for (; bits; bits &= bits - 1) {
              const Size c = base + __builtin_ctzll(bits);
              f(offsets[c], place + features[c], inside ? features[c + 1] - features[c] : 0);
              offsets[c] += width;
            }
          }
        }
      }
    });
  }

  void CheckRows() const {
    std::atomic<bool> inside{true};
    const Runs runs = Runs::OfAtMost(starts_[matrix.grid_columns()], 32768);
    team_.For(runs.count, [&](Size run, int) {
      if (!Inside(rows_ + runs.begin(run), runs.size(run))) inside = false;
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

  // Turns the mask, which runs along the rows, into a list of rows for each column.
  void ListMask(Workspace& workspace) {
    const Size columns = matrix.grid_columns(), words = matrix.words();
    const Size bands = CeilDiv(matrix.grid_rows(), 64);
    auto* flipped = workspace.Allocate<std::uint64_t>(words * 32 * bands);  // [column][band]
    auto* starts = workspace.Allocate<std::int32_t>(32 * words + 1);
    team_.For(words, [&](Size word, int) {
      std::int32_t* counts = starts + 1 + 32 * word;
      std::fill_n(counts, 32, 0);
      for (Size band = 0; band < bands; ++band) {
        std::uint64_t bits[32];
        Flip(64 * band, word, bits);
        for (int j = 0; j < 32; ++j) {
          flipped[(32 * word + j) * bands + band] = bits[j];
          counts[j] += __builtin_popcountll(bits[j]);
        }
      }
    });
    starts[0] = 0;
    std::partial_sum(starts, starts + columns + 1, starts);
    auto* rows = workspace.Allocate<std::int32_t>(starts[columns]);
    team_.For(words, [&](Size word, int) {
      for (Size column = 32 * word; column < std::min(columns, 32 * word + 32); ++column) {
        std::int32_t* next = rows + starts[column];
        for (Size band = 0; band < bands; ++band) {
          for (std::uint64_t bits = flipped[column * bands + band]; bits; bits &= bits - 1) {
            *next++ = 64 * band + __builtin_ctzll(bits);
          }
        }
      }
    });
    starts_ = starts, rows_ = rows;
  }

  // Transposes 64 rows of one word of the mask: two 32 × 32 squares of bits, side by side.
  void Flip(Size first_row, Size word, std::uint64_t (&bits)[32]) const {
    const Size rows = matrix.grid_rows(), words = matrix.words();
    const auto read = [&](Size row) -> std::uint64_t {
      return row < rows ? static_cast<std::uint32_t>(matrix.index[row * words + word]) : 0;
    };
    for (int i = 0; i < 32; ++i) bits[i] = read(first_row + i) | read(first_row + 32 + i) << 32;
    std::uint64_t low = 0x0000ffff0000ffff;
    for (int d = 16; d > 0; d /= 2, low ^= low << d) {
      for (int i = 0; i < 32; i = (i + d + 1) & ~d) {
        const std::uint64_t differing = ((bits[i] >> d) ^ bits[i + d]) & low;
        bits[i] ^= differing << d;
        bits[i + d] ^= differing;
      }
    }
  }

  void ExpandRows(Workspace& workspace) {
    auto* rows = workspace.Allocate<std::int32_t>(entries());
    const Size height = matrix.height, blocks = entries() / height;
    for (Size k = 0; k < blocks; ++k) {
      std::iota(rows + k * height, rows + (k + 1) * height, rows_[k] * height);
    }
    rows_ = rows;
  }

  Team& team_;
  const Size units_, group_columns_ = matrix.group_columns();
  const std::int32_t *starts_, *rows_;
  Panel* panels_;
};

// Fills the features [begin, end) of a tile, with zeros past the matrix's inputs.
inline void PackSparseInputs(const Pattern& pattern, In x, Size rows, Size run, Out tile) {
  const Size begin = run * kPackRun, end = std::min(pattern.inputs(), begin + kPackRun);
  const Size real = std::clamp(pattern.matrix.inputs, begin, end);
  if (real > begin) ToTile(x.At(0, begin), rows, real - begin, tile.At(begin, 0));
  Zero(tile[real], (end - real) * tile.stride);
}

}  // namespace compressproj::COMPRESSPROJ_ISA
