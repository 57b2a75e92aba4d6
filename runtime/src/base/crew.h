// A *crew* is the threads behind a team's seats, all but the caller's. One call of Team::For is a
// *round*, and the tasks that a seat starts on in a round are its *share*.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/float_mode.h"
#include "base/team.h"

namespace compressproj {

// A waiting thread spins, offers its core to others after every kSpins, and sleeps after kAwake.
constexpr int kSpins = 64;
constexpr auto kAwake = std::chrono::microseconds(200);

inline void Pause() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns whether `ready` came true within kAwake.
template <typename Ready>
bool SpinUntil(const Ready& ready) {
  const auto start = std::chrono::steady_clock::now();
  do {
    for (int i = 0; i < kSpins; ++i) {
      if (ready()) return true;
      Pause();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() - start < kAwake);
  return false;
}

// A share holds the tasks [first, last) that nobody has begun. Both ends are in one word, so that
// one exchange claims a task.
struct alignas(128) Share {
  std::atomic<std::uint64_t> range{0};

  void Set(std::uint64_t first, std::uint64_t last) { range.store(first << 32 | last); }

  // Returns -1 when there is none left.
  Size Claim(bool from_end) {
    std::uint64_t seen = range.load();
    for (;;) {
      const std::uint64_t first = seen >> 32, last = seen & 0xffffffffu;
      if (first >= last) return -1;
      const std::uint64_t rest = from_end ? seen - 1 : seen + (std::uint64_t{1} << 32);
      if (range.compare_exchange_weak(seen, rest)) return from_end ? last - 1 : first;
    }
  }
};

// The threads sleep while no team has the crew, and end with it.
class Crew {
 public:
  explicit Crew(int size) : shares_(size) {
    try {
      for (int seat = 1; seat < size; ++seat) threads_.emplace_back(&Crew::Serve, this, seat);
    } catch (const std::exception&) {
      // The threads that did start, or the caller alone, take over the others' shares.
    }
  }

  ~Crew() {
    stopping_ = true;
    ++round_;
    Wake(work_);
    for (std::thread& thread : threads_) thread.join();
  }

  int size() const { return static_cast<int>(shares_.size()); }

  // A forked process has none of its parent's threads. It can neither use nor destroy their crew.
  bool inherited() const { return process_ != getpid(); }

  void Run(Size count, Team::Function function, const void* body, bool backwards) {
    function_ = function;
    body_ = body;
    backwards_.store(backwards, std::memory_order_relaxed);
    unfinished_.store(count);
    for (int seat = 0; seat < size(); ++seat) {
      shares_[seat].Set(count * seat / size(), count * (seat + 1) / size());
    }
    ++round_;
    if (sleepers_.load() > 0) Wake(work_);
    Drain(0);
    const auto finished = [&] { return unfinished_.load() == 0; };
    if (!SpinUntil(finished)) Sleep(done_, waiting_, finished);
  }

 private:
  void Serve(int seat) {
    SetFloatMode(kFlushing);
    for (;;) {
      const std::uint64_t seen = round_.load();
      if (stopping_) return;
      Drain(seat);
      const auto called = [&] { return round_.load() != seen; };
      if (!SpinUntil(called)) Sleep(work_, sleepers_, called);
    }
  }

  // Does the seat's own share, and then what is left of the others, from their far ends.
  // A claimed task keeps its round open, so function_ and body_ are that round's.
  void Drain(int seat) {
    Size done = 0;
    for (int offset = 0; offset < size(); ++offset) {
      Share& share = shares_[(seat + offset) % size()];
      const bool from_end = backwards_.load(std::memory_order_relaxed) == (offset == 0);
      for (Size task; (task = share.Claim(from_end)) >= 0; ++done) function_(body_, task, seat);
    }
    if (done > 0 && unfinished_.fetch_sub(done) == done && waiting_.load() > 0) Wake(done_);
  }

  template <typename Ready>
  void Sleep(std::condition_variable& signal, std::atomic<int>& asleep, const Ready& ready) {
    std::unique_lock<std::mutex> lock(mutex_);
    ++asleep;
    signal.wait(lock, ready);
    --asleep;
  }

  void Wake(std::condition_variable& signal) {
    mutex_.lock();  // A thread that has counted itself asleep is then really waiting.
    mutex_.unlock();
    signal.notify_all();
  }

  std::vector<Share> shares_;
  std::vector<std::thread> threads_;
  const pid_t process_ = getpid();
  alignas(128) std::atomic<std::uint64_t> round_{0};
  Team::Function function_ = nullptr;
  const void* body_ = nullptr;
  std::atomic<bool> backwards_{false}, stopping_{false};
  alignas(128) std::atomic<Size> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0}, waiting_{0};
  std::mutex mutex_;
  std::condition_variable work_, done_;
};

}  // namespace compressproj
