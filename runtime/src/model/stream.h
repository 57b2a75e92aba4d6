// A stream owns the memory of one plan. It cuts a call into parts that fit that plan.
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
  void Reset();
  void WriteState(const float* state);

 private:
  void RunParts(Size steps, const void* const* inputs, void* const* outputs);

  const std::shared_ptr<const Model> model_;
  const Size longest_part_;
  Plan plan_;
  const AlignedMemory memory_;
  std::vector<float> saved_state_;  // It is empty if no run can fail half way.
  Size planned_steps_;
  bool started_ = false, backwards_ = false;
};

}  // namespace compressproj
