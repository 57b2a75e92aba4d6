// Times the int8 products of one frame of an LSTM, against a loop that only reads as many bytes.
// That loop finds the bytes in the same level of the cache, so the ratio is the share of the limit.
#include <chrono>

#include "int8/product.h"
#include "testing.h"

using namespace compressproj;
using namespace compressproj::testing;

namespace {

struct Pattern {
  const char* name;
  Size height, width;  // Of a block. A height of 0 stands for 4 of every 32.
  double density;
};

Floats Weights(Size inputs, Size outputs, const Pattern& pattern) {
  Floats weights(inputs * outputs);
  const Size height = pattern.height ? pattern.height : 8;
  for (Size top = 0; top < inputs; top += height) {
    for (Size left = 0; left < outputs; left += pattern.width) {
      if (Uniform() >= pattern.density) continue;
      const Size first = pattern.height ? top : top + Size(8 * Uniform());
      for (Size k = 0; k < std::max<Size>(pattern.height, 1) * pattern.width; ++k) {
        const Size input = first + k / pattern.width, output = left + k % pattern.width;
        weights[input * outputs + output] = std::ceil(127 * Uniform());
      }
    }
  }
  return weights;
}

class CountingArena : public PoisonedArena {
 public:
  void* AllocateBytes(Size size) override {
    return bytes += size, PoisonedArena::AllocateBytes(size);
  }

  Size bytes = 0;
};

// The median of calls f(0), f(1), and so on, in microseconds.
template <typename F>
double Time(const F& f) {
  using Clock = std::chrono::steady_clock;
  Doubles times;
  for (const auto end = Clock::now() + std::chrono::milliseconds(100); Clock::now() < end;) {
    const auto start = Clock::now();
    for (int call = 0; call < 8; ++call) f(call);
    times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count() / 8);
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

// Touches each cache line, in the order in which the products of a stream read their weights.
double ReadingTime(Size bytes) {
  constexpr Size kTaskLines = 1024;
  const Size lines = bytes / 2 / 64, tasks = CeilDiv(lines, kTaskLines);
  const std::vector<std::uint64_t> words(2 * lines * 8, 1);
  volatile std::uint64_t sink;
  return Time([&](int call) {
    std::uint64_t sum = 0;
    for (Size task = 0; task < 2 * tasks; ++task) {
      const Size first = (call % 2 ? tasks - 1 - task % tasks : task % tasks) * kTaskLines;
      const std::uint64_t* word = &words[(task / tasks * lines + first) * 8];
#pragma GCC unroll 8
      for (Size line = 0; line < std::min(kTaskLines, lines - first); ++line) sum ^= word[8 * line];
    }
    sink = sum;
  });
}

void Measure(const Int8Kernels& kernels, Size units, const Pattern& pattern, Size rows) {
  Resources own(1);
  CountingArena arena;
  Workspace workspace{own.team, arena};
  const Floats scales = Random(4 * units), x = Random(rows * units);
  std::vector<Int8Product> products;
  FetchShape shape{};
  for (int i = 0; i < 2; ++i) {
    const Floats weights = Weights(units, 4 * units, pattern);
    const Columns columns(
        {{Kind::kDiagonal, units, 4 * units, 1, 1, 1, 1}, weights.data(), {}, {}, 0});
    const Int8Kernel& kernel = CheapestKernel(kernels, columns);
    products.emplace_back(workspace, kernels, kernel, columns, scales.data());
    shape = kernel.shape;
  }
  float* const y = own.workspace.Allocate<float>(rows * 4 * units);
  float* const floats = own.ScratchFor(products[0], rows).floats;
  const double time = Time([&](int call) {
    for (const Int8Product& product : products) {
      Scratch scratch{floats, call % 2 == 1};
      product.Run(own.team, rows, {x.data(), units}, {y, 4 * units}, scratch);
    }
  });
  const double limit = ReadingTime(arena.bytes);
  std::printf("%-12s %5d %-14s %6d %9.0f %10.2f %10.2f %5.0f%%\n", kernels.name, int(units),
              pattern.name, shape.window, arena.bytes / 1e3, time, limit, 100 * limit / time);
}

}  // namespace

// The arguments are the name of the int8 kernels, by default the best, and the rows of a call.
int main(int count, char** arguments) {
  const Int8Kernels* kernels = UsableInt8Kernels().back();
  for (const Int8Kernels* other : UsableInt8Kernels()) {
    if (count > 1 && std::string(arguments[1]) == other->name) kernels = other;
  }
  const Pattern patterns[] = {{"dense", 1, 1, 1},
                              {"4x16 at 90%", 4, 16, 0.1},
                              {"1x16 at 90%", 1, 16, 0.1},
                              {"4 of 32", 0, 1, 1},
                              {"single at 90%", 1, 1, 0.1}};
  std::puts("kernels      units pattern        window        kB         us  us to read share");
  for (const Size units : {256, 512, 1024}) {
    for (const Pattern& pattern : patterns) {
      Measure(*kernels, units, pattern, count > 2 ? std::max(std::atoi(arguments[2]), 1) : 1);
    }
  }
}
