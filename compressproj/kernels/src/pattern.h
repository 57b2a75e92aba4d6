// The sparse matrix as the kernels walk it, derived from a sparse or a masked layout.
#pragma once

#include <atomic>
#include <numeric>

#include "engine.h"
#include "tiles.h"

namespace compressproj::COMPRESSPROJ_ISA {

constexpr Size kPanel = 16;

// The entries that feed a few neighbouring outputs: entry k multiplies input rows[k] by the
// weights at offset + k * stride.
struct Strip {
  const std::int32_t* rows;
  Size count, offset, stride;
};

// Up to kPanel outputs of one group.
struct Panel {
  Size group, unit, feature, count;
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
  Pattern(Workspace& workspace, const Matrix& matrix)
      : matrix(matrix), team_(workspace.team), units_(matrix.units()) {
    if (matrix.kind == Kind::kMasked) {
      ListMask(workspace);
    } else {
      starts_ = matrix.starts, rows_ = matrix.index;
      CheckRows();
    }
    if (matrix.height > 1) ExpandRows(workspace);
  }

  Size inputs() const { return RoundUp(matrix.grid_rows() * matrix.height, kLanes); }
  Size entries() const { return starts_[matrix.grid_columns()] * matrix.height; }
  Size panels() const { return matrix.groups * CeilDiv(units_, kPanel); }

  // Panels run through the groups first, so that a thread's share is all the gates of some units.
  Panel panel(Size index) const {
    const Size group = index % matrix.groups, unit = index / matrix.groups * kPanel;
    return {group, unit, group * units_ + unit, std::min(kPanel, units_ - unit)};
  }

  // The strip that begins at output `j` of the panel.
  Strip strip(const Panel& panel, Size j) const {
    const std::uint32_t unit = panel.unit + j, width = matrix.width;
    const Size column = panel.group * group_columns_ + unit / width;
    const Size first = starts_[column] * matrix.height, last = starts_[column + 1] * matrix.height;
    return {rows_ + first, last - first, first * width + unit % width, width};
  }

  // The weights, as [entry][width].
  const float* Values(Workspace& workspace) const {
    if (matrix.kind == Kind::kSparse) return matrix.values;
    float* values = workspace.Allocate<float>(entries() * matrix.width);
    ForEachEntry(matrix.values, [&](Size offset, Size place, Size count) {
      for (Size j = 0; j < matrix.width; j += kLanes) {
        Store(values + offset + j, Load(matrix.values + place + j, count - j), matrix.width - j);
      }
    });
    return values;
  }

  // Writes [entry][width] into a full matrix that is zero elsewhere.
  void Scatter(const float* values, float* full) const {
    const Runs runs = Runs::OfAtMost(matrix.inputs * matrix.outputs, kCacheFloats);
    team_.For(runs.count, [&](Size run, int) { Zero(full + runs.begin(run), runs.size(run)); });
    ForEachEntry(full, [&](Size offset, Size place, Size count) {
      for (Size j = 0; j < count; j += kLanes) {
        Store(full + place + j, Load(values + offset + j, count - j), count - j);
      }
    });
  }

  const Matrix matrix;

 private:
  // f(offset among the entries' weights, place in the full matrix, weights that lie inside it)
  template <typename F>
  void ForEachEntry(const float* full, const F& f) const {
    team_.For(panels(), [&](Size index, int) {
      const Panel p = panel(index);
      const Size width = matrix.width, inputs = matrix.inputs, outputs = matrix.outputs;
      for (Size j = RoundUp(p.unit, width) - p.unit; j < p.count; j += width) {
        const Strip s = strip(p, j);
        const Size feature = p.feature + j, count = std::min(width, units_ - p.unit - j);
        for (Size k = 0; k < s.count; ++k) {
          if (k + 16 < s.count) Prefetch(full, s.rows[k + 16] * outputs + feature);
          const bool inside = s.rows[k] < inputs;
          f(s.offset + k * width, inside ? s.rows[k] * outputs + feature : 0, inside ? count : 0);
        }
      }
    });
  }

  void CheckRows() const {
    std::atomic<bool> outside{false};
    const Runs runs = Runs::OfAtMost(starts_[matrix.grid_columns()], 32768);
    team_.For(runs.count, [&](Size run, int) {
      std::uint32_t largest = 0;
      for (Size k = runs.begin(run), end = runs.begin(run + 1); k < end; ++k) {
        largest = std::max(largest, static_cast<std::uint32_t>(rows_[k]));
      }
      if (largest >= matrix.grid_rows()) outside = true;
    });
    Require(!outside, "A row index of a sparse matrix lies outside it.");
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
};

// Fills the features [begin, end) of a tile, with zeros past the matrix's inputs.
inline void PackSparseInputs(const Pattern& pattern, In x, Size rows, Size run, Out tile) {
  const Size begin = run * kPackRun, end = std::min(pattern.inputs(), begin + kPackRun);
  const Size real = std::clamp(pattern.matrix.inputs, begin, end);
  if (real > begin) ToTile(x.At(0, begin), rows, real - begin, tile.At(begin, 0));
  Zero(tile[real], (end - real) * tile.stride);
}

}  // namespace compressproj::COMPRESSPROJ_ISA
