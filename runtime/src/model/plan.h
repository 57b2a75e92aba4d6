// A *plan* lays out the memory of a model for some sizes, and runs the operations in it:
//
//     | state | the slots, one after the other | the scratch of the operation that needs most |
#pragma once

#include <vector>

#include "model/model.h"

namespace compressproj {

class Plan {
 public:
  // `steps` has one entry for each input. Throws a Fault if the model cannot take these sizes.
  Plan(const Model& model, Size batch, const std::vector<Size>& steps, Size threads);

  // Makes room for calls on sequences of any length up to that planned, all of one length.
  void AllowShorter(Size planned);
  // Gives all sequences that length. The memory stays where it is.
  void Shorten(Size steps);

  Size Bytes() const { return (scratch_start_ + scratch_floats_) * sizeof(float); }
  // The memory must begin on a cache line. This sets the state to zeros.
  void Place(void* memory);

  float* state() const { return memory_; }
  Size state_floats() const { return batch * model.state_size; }
  const Value& value(const Port& port) const { return values_[port.value]; }

  // Goes from the values of the inputs to those of the outputs. `seconds` may be null.
  void Run(bool started, bool backwards, double* seconds) const;

  const Model& model;
  const Size batch;

 private:
  void FitScratch();

  const Size threads_;
  double work_ = 0;  // For the Team.
  std::vector<Value> values_;
  std::vector<Size> slot_starts_;
  Size scratch_start_ = 0, scratch_floats_ = 0;
  float* memory_ = nullptr;
};

}  // namespace compressproj
