// The functions of compressproj.h. They check their arguments, and let no exception out.
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "compressproj.h"
#include "model/file.h"
#include "model/stream.h"

struct cprt_model {
  std::shared_ptr<const compressproj::Model> shared;
};

struct cprt_stream : compressproj::Stream {
  using Stream::Stream;
};

namespace compressproj {
namespace {

constexpr std::size_t kLineBytes = kLine * sizeof(float);
constexpr std::size_t kLargestSize = std::size_t{1} << 31;

thread_local char last_error[512];

cprt_result Remember(cprt_result result, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return result;
}

template <typename Body>
cprt_result Guarded(const Body& body) noexcept {
  try {
    body();
    return CPRT_OK;
  } catch (const Fault& fault) {
    return Remember(fault.result, fault.what());
  } catch (const std::bad_alloc&) {
    return Remember(CPRT_OUT_OF_MEMORY, "There is not enough memory for these sizes.");
  } catch (const std::exception& error) {
    return Remember(CPRT_BAD_ARGUMENT, error.what());
  }
}

template <typename T>
T* Given(T* pointer, const char* name) {
  if (!pointer) Fail(CPRT_BAD_ARGUMENT, "The argument '", name, "' is NULL.");
  return pointer;
}

Size AsSize(std::size_t size, const char* name) {
  if (size >= kLargestSize)
    Fail(CPRT_BAD_ARGUMENT, "The argument '", name, "' is too large: ", size, ".");
  return size;
}

// An array of no entries may be NULL.
template <typename Pointer, typename Steps>
void CheckArrays(const Pointer* arrays, const std::deque<Port>& ports, Size batch,
                 const Steps& steps, const char* name) {
  Given(arrays, name);
  for (const Port& port : ports) {
    if (*arrays++ || batch * (port.info.is_sequence ? steps(port) : 1) == 0) continue;
    Fail(CPRT_BAD_ARGUMENT, "Among the ", name, ", the array for '", port.info.name, "' is NULL.");
  }
}

InstructionSet WantedInstructionSet() {
  const char* name = std::getenv("COMPRESSPROJ_ISA");
  if (!name || !*name) return BestInstructionSet();
  std::string known;
  for (int i = 0; i <= static_cast<int>(BestInstructionSet()); ++i) {
    if (std::strcmp(name, kInstructionSetNames[i]) == 0) return static_cast<InstructionSet>(i);
    known += (i ? ", " : "") + std::string(kInstructionSetNames[i]);
  }
  Fail(CPRT_BAD_ARGUMENT, "COMPRESSPROJ_ISA=", name,
       " cannot run on this processor; unset it, or use one of ", known, ".");
}

// Each name that COMPRESSPROJ_ISA takes is that of some int8 kernels too.
const Int8Kernels& WantedInt8Kernels() {
  const char* name = std::getenv("COMPRESSPROJ_INT8_ISA");
  if (!name || !*name) name = std::getenv("COMPRESSPROJ_ISA");
  if (!name || !*name) return *UsableInt8Kernels().back();
  std::string known;
  for (const Int8Kernels* kernels : UsableInt8Kernels()) {
    if (std::strcmp(name, kernels->name) == 0) return *kernels;
    known += (known.empty() ? "" : ", ") + std::string(kernels->name);
  }
  Fail(CPRT_BAD_ARGUMENT, "COMPRESSPROJ_INT8_ISA=", name,
       " cannot run on this processor; unset it, or use one of ", known, ".");
}

cprt_model* Loaded(std::string_view file) {
  const InstructionSet instruction_set = WantedInstructionSet();
  return new cprt_model{std::make_shared<Model>(file, instruction_set, WantedInt8Kernels())};
}

Plan PlanFor(const cprt_model* handle, const cprt_sizes* sizes) {
  const Model& model = *Given(handle, "model")->shared;
  Given(sizes, "sizes");
  std::vector<Size> steps;
  for (const Port& port : model.inputs) {
    steps.push_back(
        port.info.is_sequence ? AsSize(Given(sizes->steps, "steps")[port.value], "steps") : 1);
  }
  return Plan(model, AsSize(sizes->batch, "batch"), steps, AsSize(sizes->threads, "threads"));
}

// A call on whole sequences. Where it can, it runs them in parts, whose values stay in the cache.
class WholeCall {
 public:
  WholeCall(const cprt_model* handle, const cprt_sizes* sizes) : whole(PlanFor(handle, sizes)) {
    bool one_length = true;
    for (const Port& port : whole.model.inputs) {
      if (!port.info.is_sequence) continue;
      one_length = one_length && (steps_ < 0 || steps_ == whole.value(port).steps);
      steps_ = whole.value(port).steps;
    }
    const bool streams = one_length && whole.model.obstacle.empty() && whole.batch > 0;
    if (streams && !whole.model.bounded && steps_ % whole.model.step_multiple == 0 &&
        steps_ > 2 * Plan::StepsInPart(whole.model, whole.batch)) {
      parts_.emplace(Plan::OfParts(whole.model, whole.batch, sizes->threads));
      if (whole.model.cache_size && parts_->Bytes() > whole.Bytes()) parts_.reset();
    }
  }

  std::size_t ScratchBytes() const {
    return Addressable((parts_ ? *parts_ : whole).Bytes() + kLineBytes);
  }

  void Run(const void* const* inputs, void* const* outputs, void* scratch,
           std::size_t scratch_bytes, double* seconds) {
    const auto steps = [&](const Port& port) { return whole.value(port).steps; };
    CheckArrays(inputs, whole.model.inputs, whole.batch, steps, "inputs");
    CheckArrays(outputs, whole.model.outputs, whole.batch, steps, "outputs");
    if (scratch_bytes < ScratchBytes()) {
      Fail(CPRT_BAD_ARGUMENT, "These sizes need ", ScratchBytes(), " bytes of scratch, got ",
           scratch_bytes, ". Ask cprt_measure.");
    }
    Given(scratch, "scratch");
    if (seconds) std::fill_n(seconds, whole.model.operations.size(), 0.0);
    Plan& plan = parts_ ? *parts_ : whole;
    plan.Place(std::align(kLineBytes, plan.Bytes(), scratch, scratch_bytes));
    parts_ ? plan.RunParts(steps_, inputs, outputs, seconds)
           : plan.RunWhole(inputs, outputs, seconds);
  }

  Plan whole;

 private:
  Size steps_ = -1;
  std::optional<Plan> parts_;
};

void CheckState(const cprt_stream* stream, const float* state, std::size_t count) {
  const std::size_t floats = Given(stream, "stream")->plan().state_floats();
  if (count != floats)
    Fail(CPRT_BAD_ARGUMENT, "The state has ", floats, " floats, got ", count, ".");
  if (count) Given(state, "state");
}

}  // namespace
}  // namespace compressproj

using namespace compressproj;

const char* cprt_last_error(void) { return last_error; }

cprt_result cprt_load_file(const char* path, cprt_model** model) {
  int error = 0;
  const cprt_result result = Guarded([&] {
    *Given(model, "model") = nullptr;
    *model = Loaded(ReadFile(Given(path, "path"), error));
  });
  if (error) errno = error;
  return result;
}

cprt_result cprt_load_memory(const void* bytes, size_t size, cprt_model** model) {
  return Guarded([&] {
    *Given(model, "model") = nullptr;
    *model = Loaded({size ? static_cast<const char*>(Given(bytes, "bytes")) : "", size});
  });
}

void cprt_model_free(cprt_model* model) { delete model; }

size_t cprt_input_count(const cprt_model* model) {
  return model ? model->shared->inputs.size() : 0;
}

size_t cprt_output_count(const cprt_model* model) {
  return model ? model->shared->outputs.size() : 0;
}

const cprt_port* cprt_input(const cprt_model* model, size_t index) {
  return index < cprt_input_count(model) ? &model->shared->inputs[index].info : nullptr;
}

const cprt_port* cprt_output(const cprt_model* model, size_t index) {
  return index < cprt_output_count(model) ? &model->shared->outputs[index].info : nullptr;
}

const char* cprt_nesting(const cprt_model* model) {
  return model ? model->shared->nesting.c_str() : nullptr;
}

const char* cprt_int8_instruction_set(const cprt_model* model) {
  return model ? model->shared->int8_kernels.name : nullptr;
}

const char* cprt_instruction_set(const cprt_model* model) {
  return model ? kInstructionSetNames[static_cast<int>(model->shared->instruction_set)] : nullptr;
}

cprt_result cprt_measure(const cprt_model* model, const cprt_sizes* sizes, size_t* output_steps,
                         size_t* scratch_bytes) {
  return Guarded([&] {
    const WholeCall call(model, sizes);
    Given(output_steps, "output_steps");
    *Given(scratch_bytes, "scratch_bytes") = call.ScratchBytes();
    for (const Port& port : call.whole.model.outputs)
      *output_steps++ = call.whole.value(port).steps;
  });
}

cprt_result cprt_run(const cprt_model* model, const cprt_sizes* sizes, const void* const* inputs,
                     void* const* outputs, void* scratch, size_t scratch_bytes) {
  return cprt_run_timed(model, sizes, inputs, outputs, scratch, scratch_bytes, nullptr);
}

cprt_result cprt_run_timed(const cprt_model* model, const cprt_sizes* sizes,
                           const void* const* inputs, void* const* outputs, void* scratch,
                           size_t scratch_bytes, double* seconds) {
  return Guarded(
      [&] { WholeCall(model, sizes).Run(inputs, outputs, scratch, scratch_bytes, seconds); });
}

cprt_result cprt_stream_create(const cprt_model* model, size_t batch, size_t threads,
                               cprt_stream** stream) {
  return Guarded([&] {
    *Given(stream, "stream") = nullptr;
    if (batch == 0) Fail(CPRT_BAD_ARGUMENT, "A stream needs a batch of at least 1, got 0.");
    *stream = new cprt_stream(Given(model, "model")->shared, AsSize(batch, "batch"),
                              AsSize(threads, "threads"));
  });
}

void cprt_stream_free(cprt_stream* stream) { delete stream; }

cprt_result cprt_stream_run(cprt_stream* stream, size_t steps, const void* const* inputs,
                            void* const* outputs) {
  return Guarded([&] {
    const Plan& plan = Given(stream, "stream")->plan();
    const auto length = [count = AsSize(steps, "steps")](const Port&) { return count; };
    CheckArrays(inputs, plan.model.inputs, plan.batch, length, "inputs");
    CheckArrays(outputs, plan.model.outputs, plan.batch, length, "outputs");
    stream->Run(steps, inputs, outputs);
  });
}

size_t cprt_step_multiple(const cprt_model* model) {
  return model ? model->shared->step_multiple : 0;
}

size_t cprt_stream_output_steps(const cprt_model* model, size_t index, size_t steps) {
  if (index >= cprt_output_count(model) || steps >= kLargestSize) return 0;
  const Port& port = model->shared->outputs[index];
  return port.info.is_sequence ? model->shared->rates[port.value].Of(steps) : 1;
}

cprt_result cprt_stream_reset(cprt_stream* stream) {
  return Guarded([&] {
    const Plan& plan = Given(stream, "stream")->plan();
    std::fill_n(plan.state(), plan.state_floats(), 0.0f);
  });
}

cprt_result cprt_stream_reset_row(cprt_stream* stream, size_t row) {
  return Guarded([&] {
    const Plan& plan = Given(stream, "stream")->plan();
    if (row >= std::size_t(plan.batch))
      Fail(CPRT_BAD_ARGUMENT, "The stream has the rows 0 to ", plan.batch - 1, ", got ", row, ".");
    std::fill_n(plan.state() + row * plan.model.state_size, plan.model.state_size, 0.0f);
  });
}

size_t cprt_state_size(const cprt_model* model) { return model ? model->shared->state_size : 0; }

cprt_result cprt_stream_read_state(const cprt_stream* stream, float* state, size_t count) {
  return Guarded([&] {
    CheckState(stream, state, count);
    std::copy_n(stream->plan().state(), count, state);
  });
}

cprt_result cprt_stream_write_state(cprt_stream* stream, const float* state, size_t count) {
  return Guarded([&] {
    CheckState(stream, state, count);
    std::copy_n(state, count, stream->plan().state());
  });
}

size_t cprt_operation_count(const cprt_model* model) {
  return model ? model->shared->infos.size() : 0;
}

const cprt_operation_info* cprt_operation(const cprt_model* model, size_t index) {
  return index < cprt_operation_count(model) ? &model->shared->infos[index] : nullptr;
}
