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
  void CheckRoom(Size steps) const;
  void CopySaved(bool back);

  const std::shared_ptr<const Model> model_;
  Plan plan_;
  const AlignedMemory memory_;

  // A run that fails half way puts back the first `saved_size_` floats of each example's state.
  // Those leave out the caches, unless one changes before the last operation that may fail.
  Size risky_operations_ = 0, saved_size_ = 0;
  std::vector<float> saved_state_;
};

}  // namespace compressproj
