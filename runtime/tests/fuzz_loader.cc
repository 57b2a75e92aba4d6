// For libFuzzer. It gives each input a valid header, loads it, and runs whatever loads.
#include <cstring>
#include <string>
#include <vector>

#include "compressproj.h"
#include "model/header.h"

namespace {

constexpr std::size_t kMostBytes = 1 << 18;  // A model that needs more is only loaded.

std::string WithValidHeader(const std::uint8_t* data, std::size_t size) {
  std::string file(reinterpret_cast<const char*>(data), size);
  if (size < compressproj::kHeaderBytes) return file;
  const std::uint32_t sum = compressproj::Checksum(file.substr(compressproj::kHeaderBytes));
  const std::uint64_t length = size;
  std::memcpy(&file[12], &sum, sizeof sum);
  std::memcpy(&file[16], &length, sizeof length);
  return file;
}

void Run(const cprt_model* model, std::size_t batch, std::size_t steps) {
  const std::vector<std::size_t> input_steps(cprt_input_count(model), steps);
  std::vector<std::size_t> output_steps(cprt_output_count(model));
  const cprt_sizes sizes{batch, input_steps.data(), 1};
  std::size_t bytes;
  if (cprt_measure(model, &sizes, output_steps.data(), &bytes) != CPRT_OK) return;
  if (bytes * output_steps.size() > 64 * kMostBytes || bytes > kMostBytes) return;

  // Each array is an allocation of just its size, so that the sanitizer sees its ends.
  std::vector<std::vector<char>> arrays;
  std::vector<void*> pointers;
  const auto add = [&](const cprt_port* port, std::size_t length) {
    const std::size_t count = batch * (port->is_sequence ? length : 1) * port->width;
    pointers.push_back(arrays.emplace_back(count * (port->type == CPRT_BOOL ? 1 : 4)).data());
    for (std::size_t i = 0; port->type == CPRT_FLOAT32 && i < count; ++i) {
      static_cast<float*>(pointers.back())[i] = i % 7 * 0.5f;
    }
  };
  for (std::size_t i = 0; i < input_steps.size(); ++i) add(cprt_input(model, i), steps);
  for (std::size_t i = 0; i < output_steps.size(); ++i) add(cprt_output(model, i), output_steps[i]);
  void* const* outputs = pointers.data() + input_steps.size();
  std::vector<char> scratch(bytes);
  cprt_run(model, &sizes, pointers.data(), outputs, scratch.data(), bytes);

  cprt_stream* stream;
  if (bytes > kMostBytes / 8 || cprt_stream_create(model, batch, 1, &stream) != CPRT_OK) return;
  for (int call = 0; call < 2; ++call) cprt_stream_run(stream, steps, pointers.data(), outputs);
  cprt_stream_free(stream);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string file = WithValidHeader(data, size);
  cprt_model* model;
  if (cprt_load_memory(file.data(), file.size(), &model) != CPRT_OK) return 0;
  Run(model, 1 + size % 3, size / 3 % 7);
  cprt_model_free(model);
  return 0;
}
