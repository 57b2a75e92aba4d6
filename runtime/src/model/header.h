// The first bytes of a model file, which tell whether the rest is whole.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace compressproj {

constexpr std::size_t kHeaderBytes = 24;
constexpr std::uint32_t kFileVersion = 1;

// Checks the header, which `start` begins with, against the length of the whole file.
void CheckHeader(std::string_view start, std::uint64_t file_bytes);

// Checks the header and the checksum, and returns what follows the header.
std::string_view CheckedBody(std::string_view file);

// The CRC-32 of zlib.
std::uint32_t Checksum(std::string_view bytes);

}  // namespace compressproj
