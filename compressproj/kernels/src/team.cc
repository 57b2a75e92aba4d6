#include "team.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace compressproj {
namespace {

constexpr double kWorkPerSeat = 1 << 18;
constexpr Size kMostSeats = 256;
constexpr int kSpins = 64;                               // then offer the core to others,
constexpr auto kAwake = std::chrono::microseconds(200);  // and after this long, sleep

// Denormals are flushed to zero, as TensorFlow does. Every seat must agree, or a result would
// depend on who computed it. SetMode returns the mode that it replaces.
#if defined(__x86_64__)
constexpr unsigned kFlushing = 0x9fc0;
unsigned SetMode(unsigned mode) {
  const unsigned before = _mm_getcsr();
  _mm_setcsr(mode);
  return before;
}
void Pause() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr unsigned kFlushing = 1u << 24;
unsigned SetMode(unsigned mode) {
  std::uint64_t before;
  asm volatile("mrs %0, fpcr" : "=r"(before));
  asm volatile("msr fpcr, %0" : : "r"(std::uint64_t{mode}));
  return static_cast<unsigned>(before);
}
void Pause() { asm volatile("yield"); }
#else
constexpr unsigned kFlushing = 0;
unsigned SetMode(unsigned) { return 0; }
void Pause() {}
#endif

// Whether `ready` came true within kAwake.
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

// The tasks [first, last) that nobody has begun, in one word so that one exchange claims a task.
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

}  // namespace

// Helper threads. They are never stopped: between ops they sleep in the Pool.
class Crew {
 public:
  explicit Crew(int size) : shares_(size) {
    try {
      for (int seat = 1; seat < size; ++seat) std::thread(&Crew::Serve, this, seat).detach();
    } catch (const std::system_error&) {
      // The threads that did start, or the caller alone, take over the others' shares.
    }
  }

  int size() const { return static_cast<int>(shares_.size()); }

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
    SetMode(kFlushing);
    for (;;) {
      const std::uint64_t seen = round_.load();
      Drain(seat);
      const auto called = [&] { return round_.load() != seen; };
      if (!SpinUntil(called)) Sleep(work_, sleepers_, called);
    }
  }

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
  alignas(128) std::atomic<std::uint64_t> round_{0};
  Team::Function function_ = nullptr;
  const void* body_ = nullptr;
  std::atomic<bool> backwards_{false};
  alignas(128) std::atomic<Size> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0}, waiting_{0};
  std::mutex mutex_;
  std::condition_variable work_, done_;
};

namespace {

class Pool {
 public:
  static Pool& Get() {
    static Pool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });  // A child has no threads.
      return new Pool;
    }();
    return *pool;
  }

  // First come, first served.
  std::unique_ptr<Crew> Take(int size, Size limit) {
    std::unique_lock<std::mutex> lock(mutex_);
    const std::uint64_t ticket = tickets_++;
    freed_.wait(lock, [&] { return ticket == served_ && taken_ + size <= limit; });
    ++served_;
    freed_.notify_all();
    const auto idle = std::find_if(idle_.begin(), idle_.end(),
                                   [&](const auto& crew) { return crew->size() == size; });
    std::unique_ptr<Crew> crew;
    if (idle == idle_.end()) {
      crew = std::make_unique<Crew>(size);
    } else {
      crew = std::move(*idle);
      idle_.erase(idle);
    }
    taken_ += size;
    return crew;
  }

  void Return(std::unique_ptr<Crew> crew) {
    std::lock_guard<std::mutex> lock(mutex_);
    taken_ -= crew->size();
    idle_.push_back(std::move(crew));
    freed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  std::vector<std::unique_ptr<Crew>> idle_;
  std::uint64_t tickets_ = 0, served_ = 0;
  Size taken_ = 0;
};

// The limit or a power of two, so that crews of only a few sizes are ever made.
int Seats(Size limit, double work) {
  if (work >= limit * kWorkPerSeat) return static_cast<int>(limit);
  int seats = 1;
  while (2 * seats * kWorkPerSeat <= work) seats *= 2;
  return seats;
}

}  // namespace

Team::Team(Size limit, double work) {
  limit = std::clamp<Size>(limit, 1, kMostSeats);
  size_ = Seats(limit, work);
  if (size_ > 1) crew_ = Pool::Get().Take(size_, limit);
  saved_mode_ = SetMode(kFlushing);
}

Team::~Team() {
  SetMode(saved_mode_);
  if (crew_) Pool::Get().Return(std::move(crew_));
}

void Team::Run(Size count, Function function, const void* body, bool backwards) {
  if (crew_ && count > 1 && count < Size{1} << 32) {
    crew_->Run(count, function, body, backwards);
    return;
  }
  for (Size i = 0; i < count; ++i) function(body, backwards ? count - 1 - i : i, 0);
}

}  // namespace compressproj
