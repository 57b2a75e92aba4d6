#include "model/plan.h"

#include <algorithm>
#include <chrono>

namespace compressproj {
namespace {

// Within these limits, no size in a run overflows.
constexpr Size kMostRows = Size{1} << 28, kMostFloats = Size{1} << 40;
constexpr Size kRowsInPart = 96, kMostRowsInPart = 8192;  // Of the slowest and the fastest.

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

Plan::Plan(const Model& model, Size batch, const std::vector<Size>& steps, Size threads,
           bool of_parts)
    : model(model),
      batch(batch),
      threads_(threads),
      state_size_(of_parts ? model.state_size : model.caches_start),
      slot_starts_(model.slot_count) {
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

Size Plan::StepsInPart(const Model& model, Size batch) {
  Size fastest = 1;  // The most steps that any sequence has for one multiple of the inputs'.
  for (const Rate& rate : model.rates) fastest = std::max(fastest, rate.Of(model.step_multiple));
  const Size rows = std::clamp<Size>(kMostRowsInPart / fastest, 1, kRowsInPart);
  return CeilDiv(rows, batch) * model.step_multiple;
}

Plan Plan::OfParts(const Model& model, Size batch, Size threads) {
  const Size longest = StepsInPart(model, batch);
  Plan plan(model, batch, std::vector<Size>(model.inputs.size(), longest), threads, true);
  plan.part_steps_ = longest;
  // Fewer rows may need more scratch.
  for (Size steps = model.step_multiple; steps <= longest; steps += model.step_multiple) {
    plan.Shorten(steps);
    plan.FitScratch();
  }
  return plan;
}

void Plan::Shorten(Size steps) {
  planned_steps_ = steps;
  for (std::size_t i = 0; i < values_.size(); ++i) {
    if (model.values[i].sequence) values_[i].steps = model.rates[i].Of(steps);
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

void Plan::RunWhole(const void* const* inputs, void* const* outputs, double* seconds) {
  const auto whole = [&](const Port& port) {
    return StepRange{0, value(port).steps, value(port).steps};
  };
  for (const Port& port : model.inputs) port.Read(*inputs++, batch, whole(port), value(port));
  RunOperations(model.operations.size(), seconds);
  for (const Port& port : model.outputs) port.Write(value(port), batch, whole(port), *outputs++);
}

void Plan::RunParts(Size steps, const void* const* inputs, void* const* outputs, double* seconds) {
  for (Size first = 0; first < steps; first += part_steps_) {
    const StepRange range = ReadPart(first, steps, inputs);
    RunOperations(model.operations.size(), seconds);
    backwards_ ^= range.count % 2;
    void* const* output = outputs;
    for (const Port& port : model.outputs) {
      const Rate rate = model.rates[port.value];
      const bool is_scaled = rate.above != rate.below;  // Most calls are spared the divisions.
      const StepRange own =
          is_scaled ? StepRange{rate.Of(first), rate.Of(range.count), rate.Of(steps)} : range;
      port.Write(value(port), batch, own, *output++);
    }
  }
}

void Plan::Rehearse(Size steps, const void* const* inputs, Size operations) {
  for (Size first = 0; first < steps; first += part_steps_) {
    ReadPart(first, steps, inputs);
    RunOperations(operations, nullptr);
  }
}

StepRange Plan::ReadPart(Size first, Size steps, const void* const* inputs) {
  const StepRange range{first, std::min(part_steps_, steps - first), steps};
  if (range.count != planned_steps_) Shorten(range.count);
  for (const Port& port : model.inputs) port.Read(*inputs++, batch, range, value(port));
  return range;
}

void Plan::RunOperations(Size count, double* seconds) const {
  using Clock = std::chrono::steady_clock;
  if (batch == 0) return;
  Team team(threads_, work_, &model.threads);
  Call call{model.kernels,
            team,
            batch,
            values_.data(),
            memory_ + scratch_start_,
            {state(), state_size_},
            {part_steps_ ? state() + model.caches_start : nullptr, state_size_},
            backwards_};
  for (Size i = 0; i < count; ++i) {
    const Operation& operation = *model.operations[i];
    const auto start = seconds ? Clock::now() : Clock::time_point();
    operation.Run(call);
    if (seconds) *seconds++ += std::chrono::duration<double>(Clock::now() - start).count();
    call.state.data += operation.state_size;
    if (call.caches.data) call.caches.data += operation.cache_size;
  }
}

}  // namespace compressproj
