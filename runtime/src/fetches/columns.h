// A matrix as one list for each output, of the weights that are not 0. All fetches are planned from
// this form, whatever layout the matrix came in.
#pragma once

#include <vector>

#include "base/matrix.h"

namespace compressproj {

struct Columns {
  // Takes a kDiagonal or a kSparse matrix whose indices are valid.
  explicit Columns(const Matrix& matrix);

  Size count(Size output) const { return starts[output + 1] - starts[output]; }

  Size inputs, outputs;
  Size run;  // The outputs are runs of this many. Neighbours in different runs read other inputs.

  // Output j has the weights from starts[j] to starts[j + 1], of rising inputs.
  std::vector<Size> starts;
  std::vector<std::int32_t> input_of;
  std::vector<float> weights;
};

}  // namespace compressproj
