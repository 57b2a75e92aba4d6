// The memory and the threads that the engine borrows from its caller.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "base/sizes.h"
#include "base/team.h"

namespace compressproj {

// An *arena* hands out memory, and takes all of it back when it is destroyed.
class Arena {
 public:
  virtual ~Arena() = default;

  // The memory is uninitialised. It should begin on a cache line, and `bytes` may be 0.
  virtual void* AllocateBytes(Size bytes) = 0;

  // It is offered each plan that is used (see plans.h), and may hold on to it for a later call.
  virtual void Hold(std::shared_ptr<const void>) {}
};

struct Workspace {
  Team& team;
  Arena& arena;

  // A task must not call this, since an arena serves one thread.
  template <typename T>
  T* Allocate(Size count) {
    return static_cast<T*>(arena.AllocateBytes(count * static_cast<Size>(sizeof(T))));
  }

  // A copy that lives as long as the arena.
  template <typename T>
  const T* Keep(const std::vector<T>& items) {
    T* copy = Allocate<T>(items.size());
    std::copy(items.begin(), items.end(), copy);
    return copy;
  }
};

}  // namespace compressproj
