#include "model/matrices.h"

#include <algorithm>
#include <utility>

#include "int8/product.h"

namespace compressproj {
namespace {

// Planning fetches takes about this much memory for each output, whatever the file holds.
constexpr double kPlanningBytes = 96;

Weights ByRows(Weights weights, ModelMemory& memory) {
  return weights.kind == Kind::kSparse ? weights.Transposed(memory) : std::move(weights);
}

}  // namespace

Table::Table(const StoredMatrix& stored, ModelMemory& memory)
    : rows(stored.inputs),
      width(stored.outputs),
      scales_(stored.int8() ? stored.Scales(memory) : std::vector<float>()),
      weights_(ByRows(Weights::Of(stored, memory), memory)) {
  CheckFile(weights_.groups == 1, "a matrix with groups is looked up");
  CheckFile(stored.int8() == stored.scales_inputs, "a table has its scales by output");
}

void Table::CopyRow(Size row, float* to) const {
  CopyUnscaled(row, to);
  if (scales_.empty()) return;
  std::transform(to, to + width, to, [scale = scales_[row]](float whole) { return whole * scale; });
}

void Table::CopyUnscaled(Size row, float* to) const {
  const Weights& w = weights_;
  if (w.kind == Kind::kSparse || w.blocks > 1) std::fill_n(to, width, 0.0f);
  if (w.kind == Kind::kDiagonal) {
    const Size count = width / w.blocks;
    std::copy_n(&w.values[row * count], count, to + row / (rows / w.blocks) * count);
    return;
  }
  const Size column = row / w.width, within = row % w.width;
  for (Size block = w.starts[column]; block < w.starts[column + 1]; ++block) {
    for (Size i = 0, first = w.index[block] * w.height; i < w.height && first + i < width; ++i) {
      to[first + i] = w.values[(block * w.height + i) * w.width + within];
    }
  }
}

void Matrices::ReadList(Reader& reader) {
  for (Size left = reader.Count("the count of matrices"); left > 0; --left) {
    entries_.push_back({StoredMatrix::Read(reader)});
  }
}

const PreparedMatrix& Matrices::ReadProduct(Reader& reader) {
  Entry& entry = ReadEntry(reader);
  const bool transposed = reader.Flag("the flag for a transpose");
  PreparedMatrix& prepared = entry.products[transposed];
  if (prepared.product) return prepared;
  const StoredMatrix& stored = entry.stored;
  Weights weights = Weights::Of(stored, memory_);
  if (transposed) weights = weights.Transposed(memory_);
  memory_.Charge(kPlanningBytes * weights.outputs);
  if (!stored.int8()) return prepared = Prepare(std::move(weights));
  CheckFile(stored.scales_inputs == transposed, "a product's scales are not those of its outputs");
  return prepared = PrepareInt8(weights, stored.Scales(memory_));
}

const Table& Matrices::ReadTable(Reader& reader) {
  Entry& entry = ReadEntry(reader);
  if (!entry.table) entry.table = std::make_unique<Table>(entry.stored, memory_);
  return *entry.table;
}

Matrices::Entry& Matrices::ReadEntry(Reader& reader) {
  const Size count = entries_.size();
  Entry& entry = entries_[reader.Number("the number of a matrix", 0, count - 1)];
  used_bytes_ += std::exchange(entry.stored.file_bytes, 0);
  return entry;
}

PreparedMatrix Matrices::Prepare(Weights weights) {
  if (weights.FasterInFull()) weights = weights.InFull(memory_);
  Team team(1, 0);
  Workspace workspace{team, memory_};
  Matrix matrix = weights.View();
  if (weights.kind == Kind::kSparse) {  // The sparse kernels read these arrays where they lie.
    matrix.values = workspace.Keep(weights.values);
    matrix.index = workspace.Keep(weights.index);
    matrix.starts = workspace.Keep(weights.starts);
  }
  return {matrix.inputs, matrix.outputs, matrix.value_count, kernels_.prepare(workspace, matrix)};
}

PreparedMatrix Matrices::PrepareInt8(const Weights& weights, const std::vector<float>& scales) {
  CheckFile(weights.inputs <= kMostInt8Inputs, "an int8 matrix has more than 131,072 inputs");
  Team team(1, 0);
  Workspace workspace{team, memory_};
  const Columns columns(weights.View());
  const Int8Kernel& kernel = CheapestKernel(int8_kernels_, columns);
  const Size work = CeilDiv(weights.values.size(), kByteDepth);  // As the time of float32 counts.
  return {weights.inputs, weights.outputs, work,
          std::make_unique<Int8Product>(workspace, int8_kernels_, kernel, columns, scales.data())};
}

}  // namespace compressproj
