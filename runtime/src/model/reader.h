// Reads the fields of a model file, which docs/model-file.md defines. No read passes the end.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/sizes.h"
#include "model/fault.h"

namespace compressproj {

// The most features in a row. Up to this, a float holds every id exactly.
constexpr Size kMostWidth = Size{1} << 24;

// These two point into the file.
struct StoredFloats {
  Size count = 0;
  const char* bytes = nullptr;
  bool as_bytes = false;  // Whether each is a whole number in one signed byte.

  void CopyTo(float* to) const { CopyTo(to, 0, count); }
  void CopyTo(float* to, Size first, Size length) const;
};

struct StoredNumbers {
  Size count = 0, bits = 1;
  const char* bytes = nullptr;

  Size operator[](Size index) const;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  Size remaining() const { return static_cast<Size>(rest_.size()); }

  // `what` names the field in a message.
  Size Number(const char* what, Size least, Size most);
  Size Width(const char* what) { return Number(what, 1, kMostWidth); }
  bool Flag(const char* what) { return Number(what, 0, 1); }
  // The length of a list, each of whose items takes four bytes or more.
  Size Count(const char* what) { return Number(what, 0, remaining() / 4); }
  float Float();
  std::string_view Text();
  StoredFloats Floats();
  StoredFloats SignedBytes();
  StoredNumbers Numbers();

  // Reads a text, and returns its place among the names.
  template <typename Choice = int, std::size_t N>
  Choice OneOf(const char* what, const char* const (&names)[N]) {
    const std::string_view name = Text();
    for (std::size_t i = 0; i < N; ++i) {
      if (name == names[i]) return static_cast<Choice>(i);
    }
    FailOnUnknown(what, name);
  }

  [[noreturn]] static void FailOnUnknown(const char* what, std::string_view name);

 private:
  const char* Take(Size count);

  std::string_view rest_;
};

}  // namespace compressproj
