#include "model/stream.h"

#include <algorithm>
#include <cstring>

namespace compressproj {
namespace {

// A part has about this many rows, so that each weight that a product reads serves many of them.
constexpr Size kRowsInPart = 96;

bool AnySequence(const std::deque<Port>& ports) {
  return std::any_of(ports.begin(), ports.end(), [](auto& port) { return port.info.is_sequence; });
}

Plan PlanOfParts(const Model& model, Size batch, Size steps, Size threads) {
  if (!model.obstacle.empty()) {
    Fail(CPRT_CANNOT_STREAM, "The model cannot stream, because ", model.obstacle,
         ". Run it on whole sequences.");
  }
  Plan plan(model, batch, std::vector<Size>(model.inputs.size(), steps), threads);
  plan.AllowShorter(steps);
  return plan;
}

bool MayFail(const Model& model) {
  bool found = false;
  for (const Port& port : model.inputs) found = found || port.info.type == CPRT_INT32;
  for (const auto& operation : model.operations) found = found || operation->may_fail;
  return found;
}

}  // namespace

Stream::Stream(std::shared_ptr<const Model> model, Size batch, Size threads)
    : model_(std::move(model)),
      longest_part_(CeilDiv(kRowsInPart, batch)),
      plan_(PlanOfParts(*model_, batch, longest_part_, threads)),
      memory_(AllocateAligned(plan_.Bytes())),
      saved_state_(MayFail(*model_) ? plan_.state_floats() : 0),
      planned_steps_(longest_part_) {
  std::memset(memory_.get(), 0, plan_.Bytes());  // The first run then meets no page fault.
  plan_.Place(memory_.get());
}

void Stream::Run(Size steps, const void* const* inputs, void* const* outputs) {
  if (!AnySequence(model_->inputs)) steps = 1;
  for (const Port& port : model_->outputs) {
    if (steps > 0 || port.info.is_sequence) continue;
    Fail(CPRT_BAD_ARGUMENT, "The output '", port.info.name, "' needs at least one step, got 0.");
  }
  const bool started = started_;
  std::copy_n(plan_.state(), saved_state_.size(), saved_state_.begin());
  try {
    RunParts(steps, inputs, outputs);
  } catch (...) {
    std::copy(saved_state_.begin(), saved_state_.end(), plan_.state());
    started_ = started;
    throw;
  }
}

void Stream::RunParts(Size steps, const void* const* inputs, void* const* outputs) {
  for (Size first = 0; first < steps; first += longest_part_) {
    const StepRange range{first, std::min(longest_part_, steps - first), steps};
    if (range.count != planned_steps_) plan_.Shorten(planned_steps_ = range.count);
    const void* const* input = inputs;
    for (const Port& port : model_->inputs)
      port.Read(*input++, plan_.batch, range, plan_.value(port));
    plan_.Run(started_, backwards_, nullptr);
    started_ = true;
    backwards_ ^= range.count % 2;
    void* const* output = outputs;
    for (const Port& port : model_->outputs) {
      port.Write(plan_.value(port), plan_.batch, range, *output++);
    }
  }
}

void Stream::Reset() {
  std::fill_n(plan_.state(), plan_.state_floats(), 0.0f);
  started_ = false;
}

void Stream::WriteState(const float* state) {
  std::copy_n(state, plan_.state_floats(), plan_.state());
  started_ = true;
}

}  // namespace compressproj
