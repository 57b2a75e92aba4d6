#include "base/team.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "base/crew.h"
#include "base/float_mode.h"

namespace compressproj {
namespace {

constexpr double kWorkPerSeat = 1 << 18;
constexpr Size kMostSeats = 256;

// The process has one pool, which lends crews to teams and keeps those that are idle.
class Pool {
 public:
  static Pool& Get() {
    static Pool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });  // A child has no threads.
      return new Pool;
    }();
    return *pool;
  }

  // Waits until `size` more seats stay within the limit. Callers are served in their order.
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

}  // namespace

// A team's size is the limit or a power of two, so that crews of only a few sizes are ever made.
int Team::Seats(Size limit, double work) {
  limit = std::clamp<Size>(limit, 1, kMostSeats);
  if (work >= limit * kWorkPerSeat) return static_cast<int>(limit);
  int seats = 1;
  while (2 * seats * kWorkPerSeat <= work) seats *= 2;
  return seats;
}

Team::Team(Size limit, double work) {
  limit = std::clamp<Size>(limit, 1, kMostSeats);
  size_ = Seats(limit, work);
  if (size_ > 1) crew_ = Pool::Get().Take(size_, limit);
  saved_mode_ = SetFloatMode(kFlushing);
}

Team::~Team() {
  SetFloatMode(saved_mode_);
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
