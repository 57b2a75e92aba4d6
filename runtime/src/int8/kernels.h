// Products in 8 bits, over plain arrays.
//
// A weight is a whole number from -127 to 127, times the scale of its output. A row of x is
// *quantized* as it arrives: it is divided by its own scale, which is its largest magnitude over
// 127, and rounded. The sums of products are exact in 32 bits, and are then multiplied by both
// scales. So every instruction set gives the same bits, and nothing saturates.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "base/rows.h"
#include "fetches/fetch.h"

namespace compressproj {

constexpr Size kMostInt8Inputs = 1 << 17;  // 127 × 127 times this is below 2³¹.
constexpr int kByteDepth = 4;              // A lane of 32 bits takes this many bytes at once.
constexpr Size kCodes = 16, kNever = std::numeric_limits<Size>::max();

// The weights as a kernel reads them:
//
//   bytes     [fetch][lane][depth] of weights. With kOwnPlaces, each fetch has as many places first
//   starts    [fetch]. With kSharedPlaces, each start is followed by a word of four places
//   scales    [panel][lane]
//   biases    [panel][lane], what each sum starts from. See Int8Kernels::input_offset
//
// The panels of a *bundle* are padded to one length, and their fetches take turns in memory.
//
// A *coded* kernel takes a matrix whose weights have at most kCodes values, its *entries*. A byte
// then holds two codes: that of an even vector of the fetch, and above it that of the next vector.
// All its panels read all the inputs.
struct PackedBytes {
  const FetchedPanel* panels;
  const std::int8_t* bytes;
  const std::int32_t *starts, *biases;
  const float* scales;
  const std::int32_t* order;   // It may be null.
  const std::int8_t* entries;  // They are repeated to fill a cache line.
};

// kWidestWindow bytes can be read after the end of each row. What they hold does not matter.
struct QuantizedRows {
  Rows<const std::int8_t> bytes;
  const float* scales;
  Size count;
};

struct Int8Kernel {
  FetchShape shape;
  double cost;  // The time of a fetch, for each of its lanes. That of kAll is 1.

  // Whether it takes each row split, as bytes.h says. The second half is half a stride later.
  bool splits;
  std::uint8_t flips;  // These bits are flipped in every even byte of its weights.
  bool coded;
  int bundle;  // The panels of a bundle. `begin` below is a multiple of it.

  // Computes the panels from `begin` to `end`, for all rows.
  void (*multiply)(const PackedBytes&, Size begin, Size end, const QuantizedRows&, Out y);
};

// The kernels as they are compiled for one instruction set.
struct Int8Kernels {
  const char* name;
  int lanes;  // Those of a vector.

  // VNNI multiplies unsigned inputs by signed weights. So there 128 is added to each input, and a
  // sum starts from -128 times the sum of its weights. It may wrap around on the way, and back.
  int input_offset;

  // Writes `count` bytes, zeros up to a multiple of kByteDepth, and perhaps more. Returns the row's
  // scale, which is NaN if the row holds NaN or an infinity. Unless `second` is null, the row is
  // split, and that gets the second half.
  float (*quantize)(const float* x, Size count, std::int8_t* bytes, std::int8_t* second);

  Int8Kernel kernels[6];  // The first is of kAll.

  // The first kernel for codes. With fewer weights, decoding costs more than reading bytes does.
  Int8Kernel coded;
  Size fewest_coded_weights;
};

// Those that this processor runs, with the best last.
const std::vector<const Int8Kernels*>& UsableInt8Kernels();

}  // namespace compressproj
