// Reads a model file from the disk.
#pragma once

#include <string>

namespace compressproj {

// On Windows, `path` is in UTF-8. If the system refuses, this sets `error` to errno and throws.
std::string ReadFile(const char* path, int& error);

}  // namespace compressproj
