// A structured matrix is a list of *stages*, which a row goes through in turn. A stage is a product
// with each of some equal runs of the row, a shift and a scale for each feature, or a selection.
#pragma once

#include <list>
#include <vector>

#include "model/selection.h"

namespace compressproj {

class Stages {
 public:
  Stages() = default;  // Stands for a matrix that an operation does not have.
  explicit Stages(Loader& loader);

  explicit operator bool() const { return !stages_.empty(); }

  Size ScratchFloats(Size rows, int seats) const;

  // The rows of x and of y have no gaps between them. There is at least one.
  void Run(Team& team, Size rows, const float* x, float* y, float* scratch, bool backwards) const;

  Size inputs = 0, outputs = 0;
  Size work = 0;  // The multiply-adds of a row in the largest stage.

 private:
  struct Stage {
    const PreparedMatrix* matrix;  // It is null in a selection.
    Size runs;                     // A selection reads this many runs of one feature.
    Selection selection;
  };

  // The results of all stages but the last take turns between two buffers of this size.
  Size BufferFloats(Size rows) const { return RoundUp(rows * widest_between_, kLine); }

  std::vector<Stage> stages_;
  std::list<PreparedMatrix> affines_;  // They keep their places when this object moves.
  Size widest_between_ = 0;
};

}  // namespace compressproj
