// Sizes, and ways to round them and to cut them up.
#pragma once

#include <cstdint>

namespace compressproj {

using Size = std::int64_t;

constexpr Size kLine = 16;  // The floats in a cache line.

constexpr Size CeilDiv(Size a, Size b) { return (a + b - 1) / b; }
constexpr Size RoundUp(Size a, Size b) { return CeilDiv(a, b) * b; }

// A *span* is a range of neighbouring indices. Spans cuts [0, total) into `count` of them, of
// nearly equal size.
struct Spans {
  Size total, count;

  static Spans OfAtMost(Size total, Size most) { return {total, CeilDiv(total, most)}; }
  Size begin(Size i) const { return total * i / count; }
  Size size(Size i) const { return begin(i + 1) - begin(i); }
  Size largest() const { return count ? CeilDiv(total, count) : 0; }
};

}  // namespace compressproj
