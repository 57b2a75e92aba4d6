// The three ways in which an op is handed a matrix, and views of row-major data.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

namespace compressproj {

using Size = std::int64_t;

constexpr Size CeilDiv(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size RoundUp(Size a, Size b) { return CeilDiv(a, b) * b; }

// Becomes TensorFlow's InvalidArgumentError.
inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

enum class Kind {
  kDiagonal,  // values[blocks][inputs / blocks][groups][units / blocks]; dense with one block
  kSparse,    // values[kept][height][width] by grid column; index: their grid rows; starts
  kMasked,    // values[inputs][outputs]; index[grid rows][words]: one bit a block
};

// The outputs are `groups` runs of `units()`. No block straddles two of them.
struct Layout {
  Kind kind;
  Size inputs, outputs, groups, blocks, height, width;

  // From an op's attribute, which lists the fields in order.
  static Layout Parse(const std::vector<Size>& fields);

  Size units() const { return outputs / groups; }
  Size grid_rows() const { return CeilDiv(inputs, height); }
  Size group_columns() const { return CeilDiv(units(), width); }
  Size grid_columns() const { return groups * group_columns(); }
  Size words() const { return CeilDiv(grid_columns(), 32); }
};

struct Matrix : Layout {
  const float* values;
  const std::int32_t* index;
  const std::int32_t* starts;
  Size value_count;

  // Checks all but the rows of a sparse matrix, which the threads that read them check.
  void Check(Size index_count, Size start_count) const;
};

template <typename T>
struct Rows {
  T* data;
  Size stride;

  T* operator[](Size row) const { return data + row * stride; }
  Rows At(Size row, Size column) const { return {data + row * stride + column, stride}; }
  operator Rows<const T>() const { return {data, stride}; }
};

using In = Rows<const float>;
using Out = Rows<float>;

}  // namespace compressproj
