// The threads of one op. TensorFlow's C API does not lend its own.
#pragma once

#include <memory>

#include "layout.h"

namespace compressproj {

class Crew;

// Seats for the calling thread and some helpers, held for the length of an op. Ops that together
// want more than `limit` seats take turns, so that they do not evict each other's weights.
class Team {
 public:
  // `work` is roughly the multiply-adds between two points at which all threads must meet.
  Team(Size limit, double work);
  ~Team();

  int size() const { return size_; }

  // Runs body(task, seat) for each task in [0, count). Each seat starts on its own run of the
  // tasks, the same one every time, from the end if `backwards`. Then it takes over what others
  // have not begun, so nobody waits for a thread that has no core. The body must not throw, and
  // its result must not depend on the seat.
  template <typename Body>
  void For(Size count, const Body& body, bool backwards = false) {
    Run(
        count,
        [](const void* f, Size task, int seat) { (*static_cast<const Body*>(f))(task, seat); },
        &body, backwards);
  }

  using Function = void (*)(const void*, Size, int);

 private:
  void Run(Size count, Function function, const void* body, bool backwards);

  int size_;
  std::unique_ptr<Crew> crew_;
  unsigned saved_mode_;
};

}  // namespace compressproj
