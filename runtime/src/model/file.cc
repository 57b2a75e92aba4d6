#include "model/file.h"

#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#if defined(_WIN32)
#include <windows.h>
#endif

#include "model/fault.h"
#include "model/header.h"

namespace compressproj {
namespace {

// Length is negative if it fails. On Windows, fopen knows only the names of one code page, and
// ftell counts in 32 bits.
#if defined(_WIN32)
std::FILE* Open(const char* path) {
  std::wstring wide(std::string_view(path).size() + 1, L'\0');
  MultiByteToWideChar(CP_UTF8, 0, path, -1, wide.data(), wide.size());
  return _wfopen(wide.c_str(), L"rb");
}

std::int64_t Length(std::FILE* file) { return _fseeki64(file, 0, SEEK_END) ? -1 : _ftelli64(file); }
#else
std::FILE* Open(const char* path) { return std::fopen(path, "rb"); }

std::int64_t Length(std::FILE* file) {
  return std::fseek(file, 0, SEEK_END) ? -1 : std::ftell(file);
}
#endif

}  // namespace

// Reads the header first, so that another kind of file is refused whatever its length.
std::string ReadFile(const char* path, int& error) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(Open(path), close);
  const auto check = [&](bool succeeded) {
    if (succeeded) return;
    error = errno;
    Fail(CPRT_CANNOT_READ, "Cannot read ", path, ": ", std::generic_category().message(error), ".");
  };
  const auto read_start = [&](std::size_t most) {
    check(file && std::fseek(file.get(), 0, SEEK_SET) == 0);
    std::string bytes(most, '\0');
    bytes.resize(std::fread(bytes.data(), 1, most, file.get()));
    check(!std::ferror(file.get()));
    return bytes;
  };
  const std::string start = read_start(kHeaderBytes);
  const std::int64_t length = Length(file.get());
  check(length >= 0);
  CheckHeader(start, length);
  return read_start(length);
}

}  // namespace compressproj
