#include "model/matrices.h"

#include <algorithm>
#include <utility>

namespace compressproj {
namespace {

template <typename T>
const T* Kept(const std::vector<T>& items, Workspace& workspace) {
  T* copy = workspace.Allocate<T>(items.size());
  std::copy(items.begin(), items.end(), copy);
  return copy;
}

}  // namespace

Table::Table(Weights weights, ModelMemory& memory)
    : rows(weights.inputs),
      width(weights.outputs),
      weights_(weights.kind == Kind::kSparse ? weights.Transposed(memory) : std::move(weights)) {
  CheckFile(weights_.groups == 1, "a matrix with groups is looked up");
}

void Table::CopyRow(Size row, float* to) const {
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
  if (!prepared.product) {
    Weights weights = Weights::Of(entry.stored, memory_);
    prepared = Prepare(transposed ? weights.Transposed(memory_) : std::move(weights));
  }
  return prepared;
}

const Table& Matrices::ReadTable(Reader& reader) {
  Entry& entry = ReadEntry(reader);
  if (!entry.table) {
    entry.table = std::make_unique<Table>(Weights::Of(entry.stored, memory_), memory_);
  }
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
  Matrix matrix{weights, weights.values.data(), nullptr, nullptr, Size(weights.values.size())};
  if (weights.kind == Kind::kSparse) {  // The sparse kernels read these arrays where they lie.
    matrix.values = Kept(weights.values, workspace);
    matrix.index = Kept(weights.index, workspace);
    matrix.starts = Kept(weights.starts, workspace);
  }
  return {matrix.inputs, matrix.outputs, matrix.value_count, kernels_.prepare(workspace, matrix)};
}

}  // namespace compressproj
