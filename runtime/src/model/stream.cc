#include "model/stream.h"

#include <algorithm>
#include <cstring>

namespace compressproj {
namespace {

bool AnySequence(const std::deque<Port>& ports) {
  return std::any_of(ports.begin(), ports.end(), [](auto& port) { return port.info.is_sequence; });
}

Plan PlanOfParts(const Model& model, Size batch, Size threads) {
  if (!model.obstacle.empty()) {
    Fail(CPRT_CANNOT_STREAM, "The model cannot stream, because ", model.obstacle,
         ". Run it on whole sequences.");
  }
  return Plan::OfParts(model, batch, threads);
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
      plan_(PlanOfParts(*model_, batch, threads)),
      memory_(AllocateAligned(plan_.Bytes())),
      saved_state_(MayFail(*model_) ? plan_.state_floats() : 0) {
  std::memset(memory_.get(), 0, plan_.Bytes());  // The first run then meets no page fault.
  plan_.Place(memory_.get());
  plan_.StartThreads();
}

void Stream::Run(Size steps, const void* const* inputs, void* const* outputs) {
  if (!AnySequence(model_->inputs)) steps = 1;
  for (const Port& port : model_->outputs) {
    if (steps > 0 || port.info.is_sequence) continue;
    Fail(CPRT_BAD_ARGUMENT, "The output '", port.info.name, "' needs at least one step, got 0.");
  }
  std::copy_n(plan_.state(), saved_state_.size(), saved_state_.begin());
  try {
    plan_.RunParts(steps, inputs, outputs, nullptr);
  } catch (...) {
    std::copy(saved_state_.begin(), saved_state_.end(), plan_.state());
    throw;
  }
}

}  // namespace compressproj
