// The ways in which the engine is handed a matrix W, of `inputs` rows and `outputs` columns.
//
// The outputs are `groups` equal *groups* side by side, such as the four gates of an LSTM, and an
// output's place in its group is its *unit*. A sparse or a masked matrix is cut into a *grid* of
// *blocks* of height × width weights, each of which is kept or dropped whole. No block straddles
// two groups, so the last blocks of a group, and those of the last row, may reach past the edge.
//
//            group 0   group 1
//          +----+----+----+----+     As kSparse:  values  A B C D
//   grid   | A  |    |    | D  |                  index   0 1 1 0     the grid row of each block
//   rows   +----+----+----+----+                  starts  0 2 2 3 4   where each column begins
//          | B  |    | C  |    |
//          +----+----+----+----+     As kMasked:  values  all of W
//              grid columns                       index   0b1001, 0b0101
//
// A *chain* is a product of matrices, its *stages*. A *shared* matrix repeats one small matrix: a
// row is read as [runs][inputs of the small matrix][stride], and that matrix acts on the middle
// axis.
#pragma once

#include <cstdint>
#include <vector>

#include "base/sizes.h"

namespace compressproj {

enum class Kind {
  kDiagonal,  // values[blocks][inputs / blocks][groups][units / blocks]. One block makes it dense.
  kSparse,    // values[kept][height][width], index[kept], starts[grid columns + 1]
  kMasked,    // values[inputs][outputs], index[grid rows][words] with one bit for each block
  kShared,    // values[inputs / copies][outputs / copies], for blocks · width copies
  kPermutation,  // index[outputs / width]: which span of `width` inputs each span of outputs is
  kChain,        // The values and the indices of its stages, one stage's after another's.
};

// `blocks` counts the diagonal blocks of kDiagonal, the runs of kShared, or the stages of kChain.
// `height` and `width` are those of the grid. The width of kShared is its stride.
struct Layout {
  Kind kind;
  Size inputs, outputs, groups, blocks, height, width;

  static constexpr Size kFields = 7;

  // Takes the fields above in their order, and checks them.
  static Layout Parse(const std::vector<Size>& fields);

  Size units() const { return outputs / groups; }
  Size grid_rows() const { return CeilDiv(inputs, height); }
  Size group_columns() const { return CeilDiv(units(), width); }
  Size grid_columns() const { return groups * group_columns(); }
  Size words() const { return CeilDiv(grid_columns(), 32); }
  Size copies() const { return blocks * width; }
};

// A Matrix owns none of its arrays.
struct Matrix : Layout {
  const float* values;
  const std::int32_t* index;
  const std::int32_t* starts;
  Size value_count;
  const Matrix* stages = nullptr;

  // Checks the arrays against the layout. The grid rows of a sparse matrix are left to the kernels,
  // which check them on all threads.
  void Check(Size index_count, Size start_count) const;
};

// A matrix that has been parsed and checked, together with its stages if it is a chain.
class ParsedMatrix : public Matrix {
 public:
  struct Arrays {
    const float* values;
    const std::int32_t *index, *starts;
    Size value_count, index_count, start_count;
  };

  // `fields` are those of its layout, and then those of each stage.
  ParsedMatrix(const std::vector<Size>& fields, const Arrays& arrays);
  ParsedMatrix(const ParsedMatrix&) = delete;  // `stages` points into `stages_`.

 private:
  std::vector<Matrix> stages_;
};

}  // namespace compressproj
