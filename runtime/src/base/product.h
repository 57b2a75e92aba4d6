// Prepare, then run. To *prepare* a matrix is to choose a kernel for it, and to *pack* its weights:
// to copy them into the order in which that kernel reads them. The result is a Product. To *run* a
// Product is to multiply some rows by it.
#pragma once

#include "base/rows.h"
#include "base/team.h"

namespace compressproj {

// What a matrix is prepared for. `rows` and `calls` only guide the choice of the kernel.
struct Usage {
  bool transposed;  // The product is x Wᵀ, and not x W.
  Size rows;        // The rows of a typical run.
  Size calls;       // How many runs there will be. Packing pays only if there are enough.
};

// *Scratch* is all that a run changes besides its result. It belongs to the caller.
struct Scratch {
  float* floats;  // What they hold before a run does not matter. They should begin on a cache line.
  bool backwards = false;

  // Each pass over the weights goes the other way, and so begins with those that the last pass
  // left in the cache. The direction never changes a result.
  bool Turn() { return backwards = !backwards; }
};

// A Product never changes, so several threads may run it at once, each with its own team and
// scratch. It points into the matrix's arrays and into the arena that it was prepared with, and
// both must outlive it.
class Product {
 public:
  virtual ~Product() = default;

  // The floats of scratch that a run of exactly `rows` rows needs, on a team of `seats`.
  virtual Size ScratchFloats(Size rows, int seats) const = 0;

  // y = x W or x Wᵀ, for one row or more. A run allocates nothing.
  virtual void Run(Team& team, Size rows, In x, Out y, Scratch& scratch) const = 0;
};

}  // namespace compressproj
