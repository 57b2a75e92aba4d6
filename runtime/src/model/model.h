// A loaded model. It never changes, so all threads may share it.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "base/team.h"
#include "model/matrices.h"
#include "model/port.h"

namespace compressproj {

class Model {
 public:
  // Throws a Fault unless the file is whole and all its sizes and indices fit.
  Model(std::string_view file, InstructionSet instruction_set, const Int8Kernels& int8_kernels);

  const InstructionSet instruction_set;
  const Kernels& kernels;
  const Int8Kernels& int8_kernels;

 private:
  ModelMemory memory_;
  Matrices matrices_;

 public:
  std::string nesting;
  std::deque<Port> inputs, outputs;  // The inputs are the first values.
  std::vector<std::unique_ptr<const Operation>> operations;
  std::vector<cprt_operation_info> infos;  // One for each operation.
  std::vector<ValueType> values;

  // A *slot* is memory that values take turns in. These are the slots of the values.
  std::vector<Size> slots;
  Size slot_count = 0;

  // An example's state has the part of each operation, and then, on a cache line, the caches.
  Size state_size = 0, caches_start = 0, cache_size = 0;
  const Operation* bounded = nullptr;  // The one with the lowest max_steps, if any has a limit.
  Size bounded_state = 0;              // Where its part of the state starts.
  std::vector<Rate> rates;             // In a stream, that of each value to the inputs.
  Size step_multiple = 1;              // A stream takes a multiple of this many steps.
  std::string obstacle;  // Why the model cannot run in a stream. It is empty if the model can.

  mutable Pool threads;  // Those of its calls and its streams. They end with the model.

 private:
  void ReadOperation(Reader& reader);
  Size ReadValueNumber(Reader& reader) const;
  void AssignSlots();
  void FindObstacle();
};

}  // namespace compressproj
