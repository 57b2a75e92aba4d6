// A model is a list of operations. Each reads some *values* and makes the next ones. A value is
// [batch][steps][width] floats, whatever its type is in Keras. One that is no sequence has one
// step.
#pragma once

#include <string>
#include <vector>

#include "inference/kernels.h"
#include "model/fault.h"

namespace compressproj {

// In a stream, a sequence has `above` steps for each `below` of another.
struct Rate {
  Size above = 1, below = 1;

  Size Of(Size steps) const { return steps / below * above; }
};

// What the file fixes about a value.
struct ValueType {
  Size width;
  bool sequence;
};

// A value in one call.
struct Value {
  float* data;
  Size steps, width;

  float* Row(Size example, Size step) const { return data + (example * steps + step) * width; }
};

// What an operation is lent while it runs.
struct Call {
  const Kernels& kernels;
  Team& team;
  Size batch;
  const Value* values;  // All of the model's.
  float* scratch;
  Out state;       // The operation's own part of each example's state. Zeros begin a sequence.
  Out caches;      // Likewise its caches. `data` is null on whole sequences, which need none.
  bool backwards;  // The direction of the first pass over the weights. See Scratch.
};

// An operation never changes after it is loaded.
class Operation {
 public:
  virtual ~Operation() = default;

  // The steps of those results that are sequences. By default, all the sequences that the operation
  // reads must have the same number, and that is the answer.
  virtual Size Steps(const Value* values) const;
  virtual Size ScratchFloats(Size /*batch*/, const Value*, int /*seats*/) const { return 0; }

  // Allocates nothing, unless it throws.
  virtual void Run(const Call& call) const = 0;

  std::string name;
  std::vector<Size> inputs, sequence_inputs;  // They hold the numbers of values.
  std::vector<ValueType> results;
  Size first_result = 0;

  Size state_size = 0;             // The floats that it carries over time, for one example.
  Size cache_size = 0;             // More such floats, of which a step changes only a few.
  Size max_steps = 0;              // How far it streams, or 0. Its state begins with its position.
  const char* obstacle = nullptr;  // What keeps it from running in a stream, if anything does.
  bool may_fail = false;           // Whether Run can throw.
  bool step_by_step = false;       // Whether its products take one step at a time.
  Rate rate;                       // That of its results to its inputs.
  Size work = 0;                   // The multiply-adds of a row in its largest product.

 protected:
  const Value& Input(const Call& call, Size index = 0) const { return call.values[inputs[index]]; }
  const Value& Result(const Call& call, Size index = 0) const {
    return call.values[first_result + index];
  }

  // Throws a fault of the caller's, with the operation's name before it.
  template <typename... Parts>
  [[noreturn]] void Refuse(const Parts&... parts) const {
    Fail(CPRT_BAD_ARGUMENT, "'", name, "' ", parts..., ".");
  }
};

inline Size Operation::Steps(const Value* values) const {
  const Size steps = sequence_inputs.empty() ? 1 : values[sequence_inputs[0]].steps;
  for (const Size input : sequence_inputs) {
    if (values[input].steps == steps) continue;
    Refuse("needs sequences of one length, got ", steps, " and ", values[input].steps, " steps");
  }
  return steps;
}

}  // namespace compressproj
