// Threads. A *team* is the threads that work on one call. Each has a *seat*, a number from 0 up,
// and the caller has seat 0. A *task* is a piece of work that one thread does from start to end.
#pragma once

#include <memory>

#include "base/sizes.h"

namespace compressproj {

class Crew;

// A team holds its seats for as long as it lives. Teams that together want more than `limit` seats
// take turns, so that they do not evict each other's weights. A team of one seat allocates nothing
// and takes no lock. The thread that makes a team must be the one that uses it and destroys it.
class Team {
 public:
  // `work` is roughly the multiply-adds between two points at which all threads must meet. Little
  // work gets fewer seats than the limit.
  Team(Size limit, double work);
  ~Team();

  // The size that such a team has.
  static int Seats(Size limit, double work);

  int size() const { return size_; }

  // Runs body(task, seat) for each task in [0, count). Each seat starts on its own span of the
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
