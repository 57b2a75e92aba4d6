// A team does each task once, whatever else its threads and other teams are doing. The tasks write
// plain memory, so that ThreadSanitizer sees any ordering that the team fails to give them.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <limits>
#include <thread>

#include "testing.h"

using namespace compressproj;
using namespace compressproj::testing;

namespace {

// Each round reads what other tasks wrote in the round before.
void RunRounds(Team& team, Size tasks, Size rounds) {
  std::vector<Size> before(tasks), after(tasks), done_by_seat(team.size());
  for (Size round = 0; round < rounds; ++round) {
    const auto task = [&](Size i, int seat) {
      after[i] = before[tasks - 1 - i] + 1;
      ++done_by_seat.at(seat);
      if (i % 3 == 0) std::this_thread::yield();  // Others get tasks even if cores are few.
    };
    team.For(tasks, task, round % 2);
    before.swap(after);
  }
  Check(std::count(before.begin(), before.end(), rounds) == tasks, "each round saw the last");
  Size done = 0;
  for (const Size count : done_by_seat) done += count;
  Check(done == tasks * rounds, "each task ran once");
}

void EachTaskRunsOnce() {
  for (const int seats : {1, 2, 3, 7}) {
    Team team(seats, kMuchWork);
    for (const Size tasks : {0, 1, 2, 5, 64}) RunRounds(team, tasks, 30);
  }
}

// Calls f(seat) on every seat. No task ends until all have begun, so no thread can take two.
template <typename F>
void OnEverySeat(Team& team, const F& f) {
  std::atomic<int> begun{0};
  team.For(team.size(), [&](Size, int seat) {
    for (++begun; begun < team.size();) std::this_thread::yield();
    f(seat);
  });
}

// The pauses are long enough for the helpers to fall asleep between rounds, and the caller in one.
void SleepingThreadsWake() {
  const auto pause = [] { std::this_thread::sleep_for(std::chrono::milliseconds(2)); };
  Team team(3, kMuchWork);
  std::vector<int> rounds(3);
  for (int round = 0; round < 20; ++round) {
    pause();
    OnEverySeat(team, [&](int seat) {
      if (seat > 0) pause();
      ++rounds[seat];
    });
  }
  Check(rounds == std::vector<int>(3, 20), "each seat worked in each round");
}

void TeamsTakeTurnsWithinTheLimit() {
  constexpr int kLimit = 4;
  std::atomic<int> seated{0};
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 5; ++caller) {
    callers.emplace_back([&, caller] {
      for (int call = 0; call < 20; ++call) {
        Team team(kLimit, (caller + call) % 2 ? kMuchWork : 1 << 19);
        Check((seated += team.size()) <= kLimit, "the teams together stay within the limit");
        RunRounds(team, 9, 3);
        seated -= team.size();
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
}

// Each team waits until all are seated, so the test would never end if they took turns.
void TeamsWithPoolsNeverWait() {
  Pool first, second;
  Team shared(2, kMuchWork);
  std::atomic<int> seated{0};
  std::vector<std::thread> callers;
  for (Pool* pool : {&first, &first, &second}) {
    callers.emplace_back([&, pool] {
      Team team(2, kMuchWork, pool);
      for (++seated; seated < 3;) std::this_thread::yield();
      OnEverySeat(team, [](int) {});
      for (int call = 0; call < 20; ++call) {
        Team another(2 + call % 2, kMuchWork, pool);
        RunRounds(another, 9, 3);
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
}

void APoolKeepsItsThreads() {
  Pool pool;
  int rounds_of_helper = 0;
  for (int call = 0; call < 5; ++call) {
    Team team(2, kMuchWork, &pool);
    OnEverySeat(team, [&](int seat) {
      thread_local int rounds = 0;
      if (seat == 1) rounds_of_helper = ++rounds;
    });
  }
  Check(rounds_of_helper == 5, "one thread has served all the teams");
}

void LittleWorkGetsFewSeats() {
  Check(Team(8, 1000).size() == 1, "a small call runs alone");
  Check(Team(8, 1 << 19).size() == 2, "a middling call gets some seats");
  Check(Team(0, kMuchWork).size() == 1, "the caller always has a seat");
}

#if defined(__x86_64__) || defined(__aarch64__)
bool Flushes() {
  volatile float smallest = std::numeric_limits<float>::min();
  volatile float half = smallest / 2;
  return half == 0;
}

void DenormalsAreFlushedOnlyWithinATeam() {
  {
    Team team(3, kMuchWork);
    OnEverySeat(team, [](int) { Check(Flushes(), "every seat flushes denormals"); });
  }
  Check(!Flushes(), "the caller gets its own mode back");
}
#else
void DenormalsAreFlushedOnlyWithinATeam() { std::puts("This processor's mode is left alone."); }
#endif

}  // namespace

int main() {
  EachTaskRunsOnce();
  SleepingThreadsWake();
  TeamsTakeTurnsWithinTheLimit();
  TeamsWithPoolsNeverWait();
  APoolKeepsItsThreads();
  LittleWorkGetsFewSeats();
  DenormalsAreFlushedOnlyWithinATeam();
}
