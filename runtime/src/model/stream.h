// A stream owns the memory of one plan of parts, and keeps its state from call to call. A row
// of that state is all that the stream knows of a sequence, and it begins as zeros.
#pragma once

#include <memory>
#include <vector>

#include "model/plan.h"

namespace compressproj {

class Stream {
 public:
  Stream(std::shared_ptr<const Model> model, Size batch, Size threads);

  const Plan& plan() const { return plan_; }

  void Run(Size steps, const void* const* inputs, void* const* outputs);

 private:
  const std::shared_ptr<const Model> model_;
  Plan plan_;
  const AlignedMemory memory_;
  std::vector<float> saved_state_;  // It is empty if no run can fail half way.
};

}  // namespace compressproj
