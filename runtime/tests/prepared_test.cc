// A prepared matrix can be shared among threads, and running it allocates nothing.
#include <thread>

#include "allocations.h"
#include "matrices.h"

using namespace compressproj;
using namespace compressproj::testing;

namespace {

// The matrices are square, so that one input serves both a product and its transpose.
constexpr Size kSize = 102;

// One caller of a product, with its own rows and the result that it got while it ran alone.
struct Caller {
  Floats x, expected;
};

Caller RunAloneWithoutAllocating(const Product& product, Size rows) {
  Caller caller{Random(rows * kSize), Unwritten(rows * kSize)};
  Floats memory = Unwritten(product.ScratchFloats(rows, 1));
  Scratch scratch{memory.data()};
  const Size before = allocations;
  Team team(1, kMuchWork);
  product.Run(team, rows, {caller.x.data(), kSize}, {caller.expected.data(), kSize}, scratch);
  Check(allocations == before, "a run on one thread allocates nothing");
  return caller;
}

// A team of two adds some sums in another order than a team of one, so it may round otherwise.
void RunAgain(const Product& product, const Caller& caller, int seats) {
  const Size rows = caller.x.size() / kSize;
  Resources resources(seats, 64);
  Scratch scratch = resources.ScratchFor(product, rows);
  for (int repeat = 0; repeat < 5; ++repeat) {
    Floats y = Unwritten(rows * kSize);
    product.Run(resources.team, rows, {caller.x.data(), kSize}, {y.data(), kSize}, scratch);
    const double tolerance = seats == 1 ? 0 : kSize * kSize * kEpsilon;
    for (std::size_t i = 0; i < y.size(); ++i) {
      CheckNear(y[i], caller.expected[i], tolerance, "a shared product gives each its own result");
    }
  }
}

void OneProductServesSeveralThreads(const Engine& engine, const Matrix& matrix,
                                    const Usage& usage) {
  Resources resources(1);
  const Size before = allocations;
  const auto product = engine.prepare(resources.workspace, matrix, usage);
  Check(allocations > before, "the count sees the engine's allocations");
  std::vector<Caller> callers;
  for (Size i = 0; i < 4; ++i)
    callers.push_back(RunAloneWithoutAllocating(*product, usage.rows + i));
  std::atomic<std::size_t> ready{0};
  std::vector<std::thread> threads;
  for (std::size_t i = 0; i < callers.size(); ++i) {
    threads.emplace_back([&, i] {
      for (++ready; ready < callers.size();) std::this_thread::yield();
      RunAgain(*product, callers[i], 1 + i % 2);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

int main() {
  const RandomMatrix matrices[] = {
      {{Kind::kDiagonal, kSize, kSize, 1, 1, 1, 1}, 1},
      {{Kind::kDiagonal, kSize, kSize, 2, 3, 1, 1}, 1},
      {{Kind::kMasked, kSize, kSize, 2, 1, 1, 1}, 0.9},
      {{Kind::kMasked, kSize, kSize, 2, 1, 1, 16}, 0.05},
      {{Kind::kSparse, kSize, kSize, 2, 1, 1, 1}, 0.1},
      {{Kind::kSparse, kSize, kSize, 2, 1, 4, 4}, 0.2},
  };
  ForEachEngine([&](const Engine& engine) {
    for (const RandomMatrix& w : matrices) {
      for (const Usage usage : {Usage{false, 1, 1},
                                {false, 1, 99},
                                {false, 9, 1},
                                {false, 35, 99},
                                {true, 9, 1},
                                {true, 35, 99}}) {
        case_in_use = w.name() + ", rows " + std::to_string(usage.rows);
        OneProductServesSeveralThreads(engine, w.matrix(), usage);
      }
    }
  });
}
