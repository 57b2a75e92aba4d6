// How bad input is refused.
#pragma once

#include <stdexcept>

namespace compressproj {

// The TensorFlow ops turn this exception into an InvalidArgumentError.
inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace compressproj
