// A matrix in 8 bits as a Product.
#pragma once

#include <memory>

#include "base/product.h"
#include "base/workspace.h"
#include "fetches/plan.h"
#include "int8/kernels.h"

namespace compressproj {

// The kernel that should take the least time. The choice never changes a result.
const Int8Kernel& CheapestKernel(const Int8Kernels& kernels, const Columns& columns);

class Int8Product final : public Product {
 public:
  // The weights of `columns` are whole numbers from -127 to 127, and each output has a scale.
  // `kernel` is one of `kernels`, and if it is coded the matrix must suit it. The product keeps no
  // pointer into `columns` or `scales`.
  Int8Product(Workspace& workspace, const Int8Kernels& kernels, const Int8Kernel& kernel,
              const Columns& columns, const float* scales);

  Size ScratchFloats(Size rows, int seats) const override;
  void Run(Team& team, Size rows, In x, Out y, Scratch& scratch) const override;

 private:
  void Pack(Workspace& workspace, const FetchPlan& plan, const std::vector<std::int8_t>& entries,
            const float* scales);

  const Int8Kernels& kernels_;
  const Int8Kernel& kernel_;
  const Size inputs_, row_bytes_, chunk_rows_;
  Size panels_, weight_bytes_;
  PackedBytes packed_;
};

}  // namespace compressproj
