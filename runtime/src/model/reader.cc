#include "model/reader.h"

#include <algorithm>
#include <cstring>

namespace compressproj {

constexpr Size kLargestNumber = INT32_MAX;

void StoredFloats::CopyTo(float* to, Size first, Size length) const {
  if (as_bytes) {
    std::copy_n(reinterpret_cast<const signed char*>(bytes) + first, length, to);
  } else if (length) {
    std::memcpy(to, bytes + first * sizeof(float), length * sizeof(float));
  }
}

Size StoredNumbers::operator[](Size index) const {
  const Size first = index * bits, last = first + bits - 1;
  std::uint64_t word = 0;
  for (Size byte = last / 8; byte >= first / 8; --byte) {
    word = word << 8 | static_cast<unsigned char>(bytes[byte]);
  }
  return word >> first % 8 & ((std::uint64_t{1} << bits) - 1);
}

Size Reader::Number(const char* what, Size least, Size most) {
  std::int32_t number;
  std::memcpy(&number, Take(sizeof number), sizeof number);
  if (number < least || number > most) {
    FailOnFile(what, " is ", number, ", outside ", least, " to ", most);
  }
  return number;
}

float Reader::Float() {
  float number;
  std::memcpy(&number, Take(sizeof number), sizeof number);
  return number;
}

std::string_view Reader::Text() {
  const Size length = Number("the length of a text", 0, remaining());
  const std::string_view text(Take(length), length);
  CheckFile(text.find('\0') == text.npos, "a text holds a zero byte");
  return text;
}

StoredFloats Reader::Floats() {
  const Size count = Count("a count of floats");
  return {count, Take(count * sizeof(float))};
}

StoredFloats Reader::SignedBytes() {
  const Size count = Number("a count of bytes", 0, remaining());
  const char* bytes = Take(count);
  CheckFile(!std::memchr(bytes, 0x80, count), "an int8 weight is -128");
  return {count, bytes, true};
}

StoredNumbers Reader::Numbers() {
  const Size count = Number("a count of numbers", 0, kLargestNumber);
  const Size bits = Number("the bits of a number", 1, 31);
  return {count, bits, Take(CeilDiv(count * bits, 8))};
}

void Reader::FailOnUnknown(const char* what, std::string_view name) {
  Fail(CPRT_NEWER_FILE, "The model file has the ", what, " '", name.substr(0, 40),
       "', which this runtime does not know. Upgrade the runtime.");
}

const char* Reader::Take(Size count) {
  CheckFile(count <= remaining(), "a field reaches past its end");
  const char* taken = rest_.data();
  rest_.remove_prefix(count);
  return taken;
}

}  // namespace compressproj
