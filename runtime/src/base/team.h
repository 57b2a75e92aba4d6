// Threads. A *team* is the threads that work on one call. Each has a *seat*, a number from 0 up,
// and the caller has seat 0. A *task* is a piece of work that one thread does from start to end.
#pragma once

#include <atomic>
#include <memory>

#include "base/sizes.h"

namespace compressproj {

class Crew;

// A *pool* keeps threads from one team to the next, and ends them when it is destroyed. It takes no
// lock, and starts more threads rather than make a team wait.
class Pool {
 public:
  ~Pool();

  std::unique_ptr<Crew> Take(int size);
  void Return(std::unique_ptr<Crew> crew);

 private:
  std::atomic<Crew*> idle_[64] = {};
};

// A team holds its seats for as long as it lives. A team of one seat allocates nothing and takes no
// lock. The thread that makes a team must be the one that uses it and destroys it.
class Team {
 public:
  // `work` is roughly the multiply-adds between two points at which all threads must meet. Little
  // work gets fewer seats than the limit.
  //
  // Teams without a `pool` share the process's, whose threads never end. Where they together want
  // more than `limit` seats they take turns, so that they do not evict each other's weights.
  Team(Size limit, double work, Pool* pool = nullptr);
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
  Pool* const pool_;
  std::unique_ptr<Crew> crew_;
  unsigned saved_mode_;
};

}  // namespace compressproj
