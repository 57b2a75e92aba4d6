// A stream allocates nothing as it runs, and any number of streams share a model.
#include <thread>

#include "allocations.h"
#include "compressproj.h"
#include "testing.h"

namespace compressproj::testing {
namespace {

constexpr std::size_t kLongest = 110;  // A stream cuts a call of this length into parts.

struct Player {
  explicit Player(const cprt_model* model) : multiple(cprt_step_multiple(model)) {
    Check(cprt_stream_create(model, 1, 1, &stream) == CPRT_OK, "a stream is made");
    for (std::size_t i = 0; i < cprt_output_count(model); ++i) {
      const std::size_t steps = cprt_stream_output_steps(model, i, kLongest * multiple);
      outputs.emplace_back(steps * cprt_output(model, i)->width);
      pointers.push_back(outputs.back().data());
    }
  }
  ~Player() { cprt_stream_free(stream); }

  void Play(const Floats& input, int runs) {
    const void* inputs[] = {input.data()};
    for (int run = 0; run < runs; ++run) {
      const std::size_t steps = run % 1000 == 7 ? kLongest : 1 + (run % 50 < 3) * (run % 5);
      Check(cprt_stream_run(stream, steps * multiple, inputs, pointers.data()) == CPRT_OK,
            "a stream runs");
      if (run % 3000 == 2999) cprt_stream_reset(stream);
    }
  }

  const std::size_t multiple;
  cprt_stream* stream;
  std::vector<Floats> outputs;
  std::vector<void*> pointers;
};

// The batch gives a second thread enough work.
void TestThreadsAllocateNothing(const std::string& path) {
  constexpr std::size_t kBatch = 1024;
  cprt_model* model;
  cprt_stream* stream;
  Check(cprt_load_file(path.c_str(), &model) == CPRT_OK, "the model loads");
  Check(cprt_stream_create(model, kBatch, 2, &stream) == CPRT_OK, "a stream is made");
  Floats x = Random(kBatch * cprt_input(model, 0)->width), y(kBatch * cprt_output(model, 0)->width);
  const void* inputs[] = {x.data()};
  void* outputs[] = {y.data()};
  const long made = allocations;
  for (int run = 0; run < 3; ++run) {
    Check(cprt_stream_run(stream, 1, inputs, outputs) == CPRT_OK, "a stream runs");
  }
  Check(allocations == made, "runs on two threads allocate nothing");
  cprt_stream_free(stream);
  cprt_model_free(model);
}

void TestModel(const std::string& path) {
  case_in_use = path;
  cprt_model* model;
  Check(cprt_load_file(path.c_str(), &model) == CPRT_OK, "the model loads");
  const Floats input = Random(kLongest * cprt_step_multiple(model) * cprt_input(model, 0)->width);
  const long before = allocations;
  Player counted(model), alone(model), first(model), second(model);
  cprt_model_free(model);  // The streams keep it.
  Check(allocations > before, "allocations are counted");

  const long made = allocations;
  counted.Play(input, 10000);
  Check(allocations == made, "10,000 runs allocate nothing");

  alone.Play(input, 100);
  std::thread other([&] { second.Play(input, 100); });
  first.Play(input, 100);
  other.join();
  Check(first.outputs == alone.outputs && second.outputs == alone.outputs,
        "streams on two threads give what one gives alone");
}

}  // namespace
}  // namespace compressproj::testing

int main(int, char** arguments) {
  for (const char* name :
       {"/streaming.cprt", "/structures.cprt", "/int8.cprt", "/attention.cprt", "/frames.cprt"}) {
    compressproj::testing::TestModel(arguments[1] + std::string(name));
  }
  compressproj::testing::TestThreadsAllocateNothing(arguments[1] + std::string("/structures.cprt"));
}
