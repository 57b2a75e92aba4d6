#include "model/plan.h"

#include <algorithm>
#include <chrono>

namespace compressproj {
namespace {

// Within these limits, no size in a run overflows.
constexpr Size kMostRows = Size{1} << 28, kMostFloats = Size{1} << 40;

void CheckRows(Size batch, Size steps) {
  if (batch <= kMostRows && steps <= kMostRows && batch * steps <= kMostRows) return;
  Fail(CPRT_BAD_ARGUMENT, "The batch times the steps must be at most ", kMostRows, ", got ", batch,
       " times ", steps, ". Use smaller batches, or a stream.");
}

void CheckFloats(Size floats) {
  if (floats <= kMostFloats) return;
  Fail(CPRT_OUT_OF_MEMORY, "These sizes need over 4 TB. Use smaller batches, or a stream.");
}

}  // namespace

Plan::Plan(const Model& model, Size batch, const std::vector<Size>& steps, Size threads)
    : model(model), batch(batch), threads_(threads), slot_starts_(model.slot_count) {
  std::vector<Size> slot_floats(model.slot_count);
  values_.reserve(model.values.size());
  const auto add_value = [&](Size sequence_steps) {
    const ValueType type = model.values[values_.size()];
    const Value value{nullptr, type.sequence ? sequence_steps : 1, type.width};
    CheckRows(batch, value.steps);
    Size& floats = slot_floats[model.slots[values_.size()]];
    floats = std::max(floats, batch * value.steps * value.width);
    values_.push_back(value);
  };
  for (const Size own : steps) add_value(own);
  for (const auto& operation : model.operations) {
    const Size own = operation->Steps(values_.data());
    for (std::size_t i = 0; i < operation->results.size(); ++i) add_value(own);
    work_ = std::max(work_, 1.0 * operation->work * batch * (operation->step_by_step ? 1 : own));
  }
  scratch_start_ = RoundUp(state_floats(), kLine);
  for (Size slot = 0; slot < model.slot_count; ++slot) {
    slot_starts_[slot] = scratch_start_;
    CheckFloats(scratch_start_ += RoundUp(slot_floats[slot], kLine));
  }
  FitScratch();
}

// Fewer rows may take another kernel, which may need more scratch.
void Plan::AllowShorter(Size planned) {
  for (Size steps = 1; steps <= planned; ++steps) {
    Shorten(steps);
    FitScratch();
  }
}

void Plan::Shorten(Size steps) {
  for (std::size_t i = 0; i < values_.size(); ++i) {
    if (model.values[i].sequence) values_[i].steps = steps;
  }
}

void Plan::FitScratch() {
  const int seats = Team::Seats(threads_, work_);
  for (const auto& operation : model.operations) {
    scratch_floats_ =
        std::max(scratch_floats_, operation->ScratchFloats(batch, values_.data(), seats));
  }
  CheckFloats(scratch_floats_);
}

void Plan::Place(void* memory) {
  memory_ = static_cast<float*>(memory);
  for (std::size_t i = 0; i < values_.size(); ++i) {
    values_[i].data = memory_ + slot_starts_[model.slots[i]];
  }
  std::fill_n(state(), state_floats(), 0.0f);
}

void Plan::Run(bool started, bool backwards, double* seconds) const {
  using Clock = std::chrono::steady_clock;
  if (seconds) std::fill_n(seconds, model.operations.size(), 0.0);
  if (batch == 0) return;
  Team team(threads_, work_);
  Call call{model.kernels,
            team,
            batch,
            values_.data(),
            memory_ + scratch_start_,
            {state(), model.state_size},
            started,
            backwards};
  for (const auto& operation : model.operations) {
    const auto start = seconds ? Clock::now() : Clock::time_point();
    operation->Run(call);
    if (seconds) *seconds++ = std::chrono::duration<double>(Clock::now() - start).count();
    call.state.data += operation->state_size;
  }
}

}  // namespace compressproj
