// How the loader and a run say what is wrong. c_api.cc turns a Fault into a result and a message.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>

#include "compressproj.h"

namespace compressproj {

struct Fault : std::runtime_error {
  Fault(cprt_result result, const std::string& message)
      : std::runtime_error(message), result(result) {}

  const cprt_result result;
};

template <typename Part>
std::string AsText(const Part& part) {
  if constexpr (std::is_integral_v<Part>) {
    return std::to_string(part);
  } else {
    return std::string(part);
  }
}

// The message is the parts, one after the other.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(cprt_result result, const Parts&... parts) {
  std::string message;
  ((message += AsText(parts)), ...);
  throw Fault(result, message);
}

template <typename... Parts>
[[noreturn]] void FailOnFile(const Parts&... parts) {
  Fail(CPRT_BAD_FILE, "The model file is damaged: ", parts..., ". Copy or export it again.");
}

// `fault` says what is the case if the condition does not hold.
inline void CheckFile(bool condition, const char* fault) {
  if (!condition) FailOnFile(fault);
}

}  // namespace compressproj
