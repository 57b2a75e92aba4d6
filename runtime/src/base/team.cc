#include "base/team.h"

#if !defined(_WIN32)
#include <pthread.h>
#endif

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "base/crew.h"
#include "base/float_mode.h"

namespace compressproj {
namespace {

constexpr double kWorkPerSeat = 1 << 18;
constexpr Size kMostSeats = 256;

// The process's pool, and the queue for its seats.
class SharedPool {
 public:
  static SharedPool& Get() {
    static SharedPool* shared = [] {
#if !defined(_WIN32)
      pthread_atfork(nullptr, nullptr, [] { shared = new SharedPool; });  // A child has no queue.
#endif
      return new SharedPool;
    }();
    return *shared;
  }

  // Waits until `size` more seats stay within the limit. Callers are served in their order.
  std::unique_ptr<Crew> Take(int size, Size limit) {
    std::unique_lock<std::mutex> lock(mutex_);
    const std::uint64_t ticket = tickets_++;
    freed_.wait(lock, [&] { return ticket == served_ && taken_ + size <= limit; });
    ++served_;
    freed_.notify_all();
    std::unique_ptr<Crew> crew = pool_.Take(size);
    taken_ += size;
    return crew;
  }

  void Return(std::unique_ptr<Crew> crew) {
    std::lock_guard<std::mutex> lock(mutex_);
    taken_ -= crew->size();
    pool_.Return(std::move(crew));
    freed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable freed_;
  Pool pool_;
  std::uint64_t tickets_ = 0, served_ = 0;
  Size taken_ = 0;
};

// Empties a place of a pool. An inherited crew is left where it lies in memory.
std::unique_ptr<Crew> Emptied(std::atomic<Crew*>& place) {
  Crew* const crew = place.load() ? place.exchange(nullptr) : nullptr;
  return std::unique_ptr<Crew>(crew && !crew->inherited() ? crew : nullptr);
}

}  // namespace

Pool::~Pool() {
  for (auto& place : idle_) Emptied(place);
}

std::unique_ptr<Crew> Pool::Take(int size) {
  for (auto& place : idle_) {
    std::unique_ptr<Crew> crew = Emptied(place);
    if (crew && crew->size() == size) return crew;
    if (crew) Return(std::move(crew));
  }
  return std::make_unique<Crew>(size);
}

// A crew that finds no empty place ends.
void Pool::Return(std::unique_ptr<Crew> crew) {
  for (auto& place : idle_) {
    Crew* empty = nullptr;
    if (!place.compare_exchange_strong(empty, crew.get())) continue;
    crew.release();
    return;
  }
}

// A team's size is the limit or a power of two, so that crews of only a few sizes are ever made.
int Team::Seats(Size limit, double work) {
  limit = std::clamp<Size>(limit, 1, kMostSeats);
  if (work >= limit * kWorkPerSeat) return static_cast<int>(limit);
  int seats = 1;
  while (2 * seats * kWorkPerSeat <= work) seats *= 2;
  return seats;
}

Team::Team(Size limit, double work, Pool* pool) : pool_(pool) {
  limit = std::clamp<Size>(limit, 1, kMostSeats);
  size_ = Seats(limit, work);
  if (size_ > 1) crew_ = pool ? pool->Take(size_) : SharedPool::Get().Take(size_, limit);
  saved_mode_ = SetFloatMode(kFlushing);
}

Team::~Team() {
  SetFloatMode(saved_mode_);
  if (crew_) pool_ ? pool_->Return(std::move(crew_)) : SharedPool::Get().Return(std::move(crew_));
}

void Team::Run(Size count, Function function, const void* body, bool backwards) {
  if (crew_ && count > 1 && count < Size{1} << 32) {
    crew_->Run(count, function, body, backwards);
    return;
  }
  for (Size i = 0; i < count; ++i) function(body, backwards ? count - 1 - i : i, 0);
}

}  // namespace compressproj
