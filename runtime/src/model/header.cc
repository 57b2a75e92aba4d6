#include "model/header.h"

#include <array>
#include <cstring>

#include "model/fault.h"

namespace compressproj {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "The file is read as it lies.");

// A transfer as text would change the last four bytes.
constexpr std::string_view kMagic = "CPRT\r\n\x1a\n";

struct Header {
  char magic[8];
  std::uint32_t version, checksum;
  std::uint64_t file_bytes;
};
static_assert(sizeof(Header) == kHeaderBytes);

Header HeaderOf(std::string_view start) {
  Header header;
  std::memcpy(&header, start.data(), sizeof header);
  return header;
}

// Table t holds the checksum of each byte with t zeros after it, so eight bytes go in one round.
constexpr auto kTables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t sum = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) sum = sum >> 1 ^ (sum & 1) * 0xedb88320u;
      table[byte] = sum;
    }
  }
  return tables;
}();

}  // namespace

void CheckHeader(std::string_view start, std::uint64_t file_bytes) {
  if (start.substr(0, 4) != kMagic.substr(0, std::min<std::size_t>(start.size(), 4))) {
    Fail(CPRT_BAD_FILE,
         "This is not a model file of the runtime, which begins with CPRT. Write one with "
         "cp.export(model, path, format=\"runtime\").");
  }
  if (start.size() < kHeaderBytes) FailOnFile("it is cut short after ", start.size(), " bytes");
  CheckFile(start.substr(0, kMagic.size()) == kMagic,
            "its first bytes have changed, as they do in a transfer as text");
  const Header header = HeaderOf(start);
  if (header.version > kFileVersion) {
    Fail(CPRT_NEWER_FILE, "The model file has the newer version ", header.version,
         ", and this runtime reads up to version ", kFileVersion, ". Upgrade the runtime.");
  }
  CheckFile(header.version > 0, "its version is 0");
  if (file_bytes != header.file_bytes) {
    FailOnFile(file_bytes < header.file_bytes ? "it is cut short, with " : "it is too long, with ",
               file_bytes, " bytes where its header says ", header.file_bytes);
  }
}

std::string_view CheckedBody(std::string_view file) {
  CheckHeader(file, file.size());
  const std::string_view body = file.substr(kHeaderBytes);
  CheckFile(Checksum(body) == HeaderOf(file).checksum, "its checksum does not match its bytes");
  return body;
}

std::uint32_t Checksum(std::string_view bytes) {
  std::uint32_t sum = ~0u;
  for (std::uint64_t word; bytes.size() >= 8; bytes.remove_prefix(8)) {
    std::memcpy(&word, bytes.data(), 8);
    word ^= sum;
    sum = 0;
    for (int i = 0; i < 8; ++i) sum ^= kTables[7 - i][word >> 8 * i & 255];
  }
  for (const unsigned char byte : bytes) sum = sum >> 8 ^ kTables[0][(sum ^ byte) & 255];
  return ~sum;
}

}  // namespace compressproj
