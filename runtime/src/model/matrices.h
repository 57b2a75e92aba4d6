// The matrices of a model. Each is prepared once, however many operations use it.
#pragma once

#include <memory>
#include <vector>

#include "inference/kernels.h"
#include "int8/kernels.h"
#include "model/weights.h"

namespace compressproj {

// A matrix that is read by rows.
class Table {
 public:
  Table(const StoredMatrix& stored, ModelMemory& memory);

  void CopyRow(Size row, float* to) const;

  const Size rows, width;

 private:
  void CopyUnscaled(Size row, float* to) const;

  const std::vector<float> scales_;  // In int8, one for each row.
  const Weights weights_;  // A sparse matrix is held transposed, so that a row's blocks are a list.
};

struct PreparedMatrix {
  Size inputs, outputs, weights;
  std::unique_ptr<const Product> product;
};

class Matrices {
 public:
  Matrices(const Kernels& kernels, const Int8Kernels& int8_kernels, ModelMemory& memory)
      : kernels_(kernels), int8_kernels_(int8_kernels), memory_(memory) {}

  // Reads the file's list of matrices. The file must outlive all calls of the two methods below.
  void ReadList(Reader& reader);

  // Each reads the number of a matrix. What they return lives as long as this object.
  const PreparedMatrix& ReadProduct(Reader& reader);
  const Table& ReadTable(Reader& reader);

  // The bytes in the file of all matrices that have been used so far.
  Size used_bytes() const { return used_bytes_; }

 private:
  struct Entry {
    StoredMatrix stored;
    PreparedMatrix products[2] = {};  // With the matrix, and with its transpose.
    std::unique_ptr<const Table> table = nullptr;
  };

  Entry& ReadEntry(Reader& reader);
  PreparedMatrix Prepare(Weights weights);
  PreparedMatrix PrepareInt8(const Weights& weights, const std::vector<float>& scales);

  const Kernels& kernels_;
  const Int8Kernels& int8_kernels_;
  ModelMemory& memory_;
  std::vector<Entry> entries_;
  Size used_bytes_ = 0;
};

}  // namespace compressproj
