#include "model/stream.h"

#include <algorithm>
#include <cstring>

#include "model/position.h"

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

}  // namespace

Stream::Stream(std::shared_ptr<const Model> model, Size batch, Size threads)
    : model_(std::move(model)),
      plan_(PlanOfParts(*model_, batch, threads)),
      memory_(AllocateAligned(plan_.Bytes())) {
  for (const Port& port : model_->inputs) {
    if (port.info.type == CPRT_INT32) saved_size_ = model_->caches_start;
  }
  bool after_cache = false;
  for (std::size_t i = 0; i < model_->operations.size(); ++i) {
    after_cache = after_cache || model_->operations[i]->cache_size;
    if (!model_->operations[i]->may_fail) continue;
    risky_operations_ = i + 1;
    saved_size_ = after_cache ? model_->state_size : model_->caches_start;
  }
  saved_state_.resize(batch * saved_size_);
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
  if (const Size multiple = model_->step_multiple; multiple > 1 && steps % multiple) {
    Fail(CPRT_BAD_ARGUMENT, "The model has strides in time, so a stream takes a multiple of ",
         multiple, " steps, got ", steps, ". Keep the rest for the next call, or pad it.");
  }
  CheckRoom(steps);
  CopySaved(false);
  try {
    // A later part must not fail once an earlier one has changed a cache that is not saved.
    const bool at_risk = saved_size_ > 0 && saved_size_ < model_->state_size;
    if (at_risk && steps > Plan::StepsInPart(*model_, plan_.batch)) {
      plan_.Rehearse(steps, inputs, risky_operations_);
      CopySaved(true);
    }
    plan_.RunParts(steps, inputs, outputs, nullptr);
  } catch (...) {
    CopySaved(true);
    throw;
  }
}

void Stream::CheckRoom(Size steps) const {
  const Operation* const bounded = model_->bounded;
  if (bounded) steps = model_->rates[bounded->first_result].Of(steps);
  for (Size b = 0; bounded && b < plan_.batch; ++b) {
    const Size done = ReadPosition(plan_.state() + b * model_->state_size + model_->bounded_state);
    if (done + steps <= bounded->max_steps) continue;
    Fail(CPRT_BAD_ARGUMENT, "'", bounded->name, "' streams up to max_steps=", bounded->max_steps,
         ", got ", steps, " more after ", done,
         ". Reset the stream, or export with a higher max_steps.");
  }
}

void Stream::CopySaved(bool back) {
  for (Size b = 0; saved_size_ && b < plan_.batch; ++b) {
    float *const own = plan_.state() + b * model_->state_size, *const saved =
                                                                   &saved_state_[b * saved_size_];
    std::copy_n(back ? saved : own, saved_size_, back ? own : saved);
  }
}

}  // namespace compressproj
