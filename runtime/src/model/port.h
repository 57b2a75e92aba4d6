// A model's inputs and outputs, and the copies between the caller's arrays and the values.
#pragma once

#include <string>
#include <vector>

#include "model/operation.h"
#include "model/reader.h"

namespace compressproj {

// The steps [first, first + count) of the caller's sequences, which have `total` steps.
struct StepRange {
  Size first, count, total;
};

class Port {
 public:
  explicit Port(Reader& reader);
  Port(const Port&) = delete;  // `info` points into the object.

  ValueType type() const { return {Size(info.width), info.is_sequence != 0}; }

  void Read(const void* array, Size batch, StepRange range, const Value& to) const;
  void Write(const Value& from, Size batch, StepRange range, void* array) const;

  cprt_port info;
  Size value = 0;  // The number of the value that it fills or reads.

 private:
  const std::string name_;
  std::vector<std::size_t> shape_;
};

}  // namespace compressproj
