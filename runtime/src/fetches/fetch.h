// The kernels of int8/ and of inference/permuted.h compute a panel of outputs at a time, one output
// in each lane. Their unit of work is a *fetch*: it brings `depth` inputs to each lane, and
// multiplies them by the lane's next `depth` weights. A lane with nothing to multiply has weights
// of 0. A fetch reads inputs from its *start* on, and they reach the lanes in one of four ways:
//
//                 x:  a b c d e f g h i j k l m n o p      lane 0   lane 1
//   kAll              ^^^^^^^                              a b c d  a b c d   then e to h
//   kNeighbours               ^^^^^^^                      e f g h  e f g h
//   kSharedPlaces    [  ^     ^     ^ ^            ]       b e h i  b e h i
//   kOwnPlaces       [  ^ ^   ^   ^ ^ ^   ^ ^      ]       b e h l  c g i k
//
// The last two load a *permute window* of x into registers, and pick from it by stored *places*, a
// byte for each input. One permute instruction thus does the work of a gather.
#pragma once

#include "base/sizes.h"

namespace compressproj {

enum class Reach { kAll, kNeighbours, kSharedPlaces, kOwnPlaces };

struct FetchShape {
  Reach reach;
  int lanes;          // The outputs of a panel.
  int depth;          // The inputs that a lane gets.
  int window;         // The inputs that it can get them from. Without places, that is the depth.
  int alignment = 1;  // Each start is a multiple of this power of two.

  Size StartFor(Size input) const { return input & -alignment; }
};

constexpr int kMostPanelLanes = 64, kWidestWindow = 256;

// Lane i computes the output `first_output + i`. Where a matrix has an *order* of its outputs, it
// computes the one at that place in the order.
struct FetchedPanel {
  Size first_fetch;
  std::int32_t fetches, first_output, outputs;
};

}  // namespace compressproj
