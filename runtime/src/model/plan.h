// A *plan* lays out the memory of a model for some sizes, and runs the operations in it:
//
//     | state | the slots, one after the other | the scratch of the operation that needs most |
//
// After the scratch there is room for a selection's last window.
#pragma once

#include <vector>

#include "model/model.h"

namespace compressproj {

class Plan {
 public:
  // For a model that can stream. The plan holds a *part* of a sequence: as many steps as give each
  // weight that a product reads many rows to serve, and no more than stay in the cache.
  static Plan OfParts(const Model& model, Size batch, Size threads);
  static Size StepsInPart(const Model& model, Size batch);

  // `steps` has one entry for each input. Throws a Fault if the model cannot take these sizes.
  // A plan of whole sequences has no caches in its state.
  Plan(const Model& model, Size batch, const std::vector<Size>& steps, Size threads,
       bool of_parts = false);

  Size Bytes() const {
    return (scratch_start_ + scratch_floats_ + model.kernels.window) * sizeof(float);
  }
  // The memory must begin on a cache line. This sets the state to zeros.
  void Place(void* memory);
  // Spares the first run the wait for new threads.
  void StartThreads() const { Team(threads_, work_, &model.threads); }

  float* state() const { return memory_; }
  Size state_floats() const { return batch * state_size_; }
  const Value& value(const Port& port) const { return values_[port.value]; }

  // Runs sequences of the lengths planned. Unless `seconds` is null, each operation adds its time.
  void RunWhole(const void* const* inputs, void* const* outputs, double* seconds);
  // Runs the next `steps` of all sequences, in a plan of parts.
  void RunParts(Size steps, const void* const* inputs, void* const* outputs, double* seconds);
  // Reads those steps and runs only the first `operations` on them, to see whether any throws.
  void Rehearse(Size steps, const void* const* inputs, Size operations);

  const Model& model;
  const Size batch;

 private:
  // Gives the inputs that length. The memory stays where it is.
  void Shorten(Size steps);
  void FitScratch();
  StepRange ReadPart(Size first, Size steps, const void* const* inputs);
  void RunOperations(Size count, double* seconds) const;

  const Size threads_, state_size_;
  double work_ = 0;  // For the Team.
  std::vector<Value> values_;
  std::vector<Size> slot_starts_;
  Size scratch_start_ = 0, scratch_floats_ = 0;
  float* memory_ = nullptr;
  Size part_steps_ = 0, planned_steps_ = 0;
  bool backwards_ = false;
};

}  // namespace compressproj
