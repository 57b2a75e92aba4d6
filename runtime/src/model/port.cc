#include "model/port.h"

#include <algorithm>
#include <cmath>

namespace compressproj {
namespace {

constexpr const char* kTypeNames[] = {"float32", "int32", "bool"};  // In the order of cprt_type.

// Calls f(place in the caller's array, place in the value, count) for each example.
template <typename F>
void ForExamples(const cprt_port& port, Size batch, StepRange range, const F& f) {
  if (!port.is_sequence) range = {0, 1, 1};
  const Size width = port.width, count = range.count * width;
  if (count == 0) return;
  for (Size b = 0; b < batch; ++b) f((b * range.total + range.first) * width, b * count, count);
}

// A float outside the range, or NaN, has no defined conversion.
std::int32_t AsInteger(float x) { return std::abs(x) < 0x1p31f ? std::int32_t(x) : INT32_MIN; }

}  // namespace

Port::Port(Reader& reader) : info{}, name_(reader.Text()) {
  info.name = name_.c_str();
  info.type = reader.OneOf<cprt_type>("type", kTypeNames);
  info.is_sequence = reader.Flag("the flag for a sequence");
  info.declared_steps = reader.Number("a declared number of steps", 0, INT32_MAX);
  info.rank = reader.Number("a port's rank", 0, CPRT_MOST_AXES);
  info.width = 1;
  while (shape_.size() < info.rank) {
    shape_.push_back(reader.Number("the size of a port's axis", 1, kMostWidth / info.width));
    info.width *= shape_.back();
  }
  info.shape = shape_.data();
}

void Port::Read(const void* array, Size batch, StepRange range, const Value& to) const {
  ForExamples(info, batch, range, [&](Size theirs, Size ours, Size count) {
    float* const floats = to.data + ours;
    if (info.type == CPRT_FLOAT32) {
      std::copy_n(static_cast<const float*>(array) + theirs, count, floats);
    } else if (info.type == CPRT_BOOL) {
      const auto* flags = static_cast<const unsigned char*>(array) + theirs;
      std::transform(flags, flags + count, floats, [](unsigned char flag) { return flag != 0; });
    } else {
      const auto* numbers = static_cast<const std::int32_t*>(array) + theirs;
      std::transform(numbers, numbers + count, floats, [&](Size number) {
        if (std::abs(number) <= kMostWidth) return float(number);
        Fail(CPRT_BAD_ARGUMENT, "The input '", name_, "' holds ", number,
             ", and the runtime takes whole numbers up to ", kMostWidth, ".");
      });
    }
  });
}

void Port::Write(const Value& from, Size batch, StepRange range, void* array) const {
  ForExamples(info, batch, range, [&](Size theirs, Size ours, Size count) {
    const float *const begin = from.data + ours, *const end = begin + count;
    if (info.type == CPRT_FLOAT32) {
      std::copy(begin, end, static_cast<float*>(array) + theirs);
    } else if (info.type == CPRT_BOOL) {
      std::transform(begin, end, static_cast<unsigned char*>(array) + theirs,
                     [](float x) { return x != 0; });
    } else {
      std::transform(begin, end, static_cast<std::int32_t*>(array) + theirs, AsInteger);
    }
  });
}

}  // namespace compressproj
