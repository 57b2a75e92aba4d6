#include "model/weights.h"

#include <algorithm>
#include <numeric>

namespace compressproj {
namespace {

constexpr const char* kLayoutNames[] = {"diagonal", "sparse"};  // In the order of Kind.
enum Encoding { kFloat32, kCodebook, kInt8, kInt8Codebook, kScaledCodebook };
constexpr const char* kEncodingNames[] = {"float32", "codebook", "int8", "int8_codebook",
                                          "scaled_codebook"};

Layout ReadLayout(Reader& reader) {
  Layout layout{reader.OneOf<Kind>("layout", kLayoutNames), 0, 0, 0, 1, 1, 1};
  layout.inputs = reader.Width("a matrix's inputs");
  layout.outputs = reader.Width("a matrix's outputs");
  layout.groups = reader.Width("a matrix's groups");
  CheckFile(layout.outputs % layout.groups == 0, "a matrix's groups do not divide its outputs");
  if (layout.kind == Kind::kSparse) {
    layout.height = reader.Width("a block's height");
    layout.width = reader.Width("a block's width");
  } else {
    layout.blocks = reader.Width("a matrix's diagonal blocks");
    CheckFile(layout.inputs % layout.blocks == 0 && layout.units() % layout.blocks == 0,
              "a matrix's diagonal blocks do not divide its sizes");
  }
  return layout;
}

std::vector<float> Values(const StoredMatrix& stored, ModelMemory& memory) {
  const Size entry = stored.entry;
  auto values = memory.Zeros<float>(entry ? stored.codes.count * entry : stored.floats.count);
  if (!entry) stored.floats.CopyTo(values.data());
  for (Size i = 0; i < stored.codes.count; ++i) {
    const Size code = stored.codes[i];
    CheckFile((code + 1) * entry <= stored.floats.count, "a code lies outside its codebook");
    stored.floats.CopyTo(&values[i * entry], code * entry, entry);
  }
  if (stored.int8() || stored.scales.count == 0) return values;
  const std::vector<float> scales = stored.Scales(memory);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] *= scales[i % scales.size()];
  return values;
}

// to[column][row] = from[row][column]
void Transpose(const float* from, Size rows, Size columns, float* to) {
  for (Size first = 0; first < rows; first += kLine) {
    for (Size column = 0; column < columns; ++column) {
      for (Size row = first; row < std::min(rows, first + kLine); ++row) {
        to[column * rows + row] = from[row * columns + column];
      }
    }
  }
}

}  // namespace

StoredMatrix StoredMatrix::Read(Reader& reader) {
  const Size before = reader.remaining();
  StoredMatrix stored{ReadLayout(reader)};
  double expected = 1.0 * stored.inputs / stored.blocks * stored.outputs;
  if (stored.kind == Kind::kSparse) {
    stored.counts = reader.Numbers();
    stored.gaps = reader.Numbers();
    CheckFile(stored.counts.count == stored.grid_columns(),
              "a sparse matrix lacks one count for each column of blocks");
    expected = 1.0 * stored.gaps.count * stored.height * stored.width;
  }
  const auto encoding = reader.OneOf<Encoding>("encoding", kEncodingNames);
  const bool coded = encoding != kFloat32 && encoding != kInt8;
  if (encoding == kInt8 || encoding == kInt8Codebook) {
    stored.scales_inputs = reader.Flag("the flag for scales by input");
    stored.scales = reader.Floats();
    const Size count = stored.scales.count;
    CheckFile(count == 1 || count == (stored.scales_inputs ? stored.inputs : stored.outputs),
              "a matrix's scales do not fit its sizes");
    stored.floats = reader.SignedBytes();
  } else {
    if (encoding == kScaledCodebook) {
      stored.scales = reader.Floats();
      CheckFile(stored.kind == Kind::kDiagonal && stored.blocks == 1 &&
                    stored.scales.count == stored.outputs,
                "a codebook's scales do not fit its matrix");
    }
    stored.floats = reader.Floats();
  }
  if (coded) {
    stored.entry = reader.Width("the width of a codebook");
    stored.codes = reader.Numbers();
  }
  CheckFile(expected == (coded ? stored.codes.count * stored.entry : stored.floats.count),
            "a matrix's weights do not fit its sizes");
  stored.file_bytes = before - reader.remaining();
  return stored;
}

std::vector<float> StoredMatrix::Scales(ModelMemory& memory) const {
  std::vector<float> each = memory.Zeros<float>(scales_inputs ? inputs : outputs);
  scales.CopyTo(each.data());
  std::fill(each.begin() + scales.count, each.end(), each[0]);
  return each;
}

Weights Weights::Of(const StoredMatrix& stored, ModelMemory& memory) {
  Weights weights{stored, Values(stored, memory)};
  if (stored.kind != Kind::kSparse) return weights;
  weights.starts = memory.Zeros<std::int32_t>(stored.counts.count + 1);
  weights.index = memory.Zeros<std::int32_t>(stored.gaps.count);
  const Size grid_rows = stored.grid_rows();
  Size block = 0;
  for (Size column = 0; column < stored.counts.count; ++column) {
    const Size end = block + stored.counts[column];
    CheckFile(end <= stored.gaps.count, "a sparse matrix counts more blocks than it has");
    for (Size above = -1; block < end; above = weights.index[block++]) {
      const Size row = above + 1 + stored.gaps[block];
      CheckFile(row < grid_rows, "a block of a sparse matrix lies outside it");
      weights.index[block] = row;
    }
    weights.starts[column + 1] = end;
  }
  CheckFile(block == stored.gaps.count, "a sparse matrix counts fewer blocks than it has");
  return weights;
}

Weights Weights::Transposed(ModelMemory& memory) const {
  CheckFile(groups == 1, "a matrix with groups is transposed or looked up");
  Weights result{{kind, outputs, inputs, 1, blocks, width, height},
                 memory.Zeros<float>(values.size())};
  if (kind == Kind::kDiagonal) {
    const Size rows = inputs / blocks, columns = outputs / blocks;
    for (Size at = 0; at < blocks * rows * columns; at += rows * columns) {
      Transpose(&values[at], rows, columns, &result.values[at]);
    }
    return result;
  }
  result.index = memory.Zeros<std::int32_t>(index.size());
  result.starts = memory.Zeros<std::int32_t>(grid_rows() + 1);
  for (const Size row : index) ++result.starts[row + 1];
  std::partial_sum(result.starts.begin(), result.starts.end(), result.starts.begin());
  std::vector<std::int32_t> next = result.starts;
  for (Size column = 0, size = height * width; column < grid_columns(); ++column) {
    for (Size block = starts[column]; block < starts[column + 1]; ++block) {
      const Size place = next[index[block]]++;
      result.index[place] = column;
      Transpose(&values[block * size], height, width, &result.values[place * size]);
    }
  }
  return result;
}

bool Weights::FasterInFull() const {
  // A weight of a block of this width costs so many of a dense matrix.
  const double cost = width % 16 == 0 ? 1.15 : width % 4 == 0 ? 2 : 4;
  return kind == Kind::kSparse && cost * values.size() > 1.0 * inputs * outputs;
}

Weights Weights::InFull(ModelMemory& memory) const {
  Weights full{{Kind::kDiagonal, inputs, outputs, groups, 1, 1, 1},
               memory.Zeros<float>(inputs * outputs)};
  for (Size column = 0; column < grid_columns(); ++column) {
    const Size unit = column % group_columns() * width, count = std::min(width, units() - unit);
    float* const top = &full.values[column / group_columns() * units() + unit];
    for (Size block = starts[column]; block < starts[column + 1]; ++block) {
      for (Size i = 0, input = index[block] * height; i < height && input + i < inputs; ++i) {
        std::copy_n(&values[(block * height + i) * width], count, top + (input + i) * outputs);
      }
    }
  }
  return full;
}

}  // namespace compressproj
