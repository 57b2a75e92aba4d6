// What the tests share. Each is a program that stops at its first failed check.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace compressproj::testing {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

constexpr double kEpsilon = 0x1p-23;  // The spacing of floats at 1.
constexpr double kMuchWork = 1e18;    // A team with this much gets all the seats that it asks for.

inline std::string instruction_set_in_use, case_in_use;  // A failure prints these.

inline void Check(bool condition, const char* claim) {
  if (condition) return;
  std::fprintf(stderr, "FAILED: %s (%s %s)\n", claim, instruction_set_in_use.c_str(),
               case_in_use.c_str());
  std::_Exit(1);
}

// NaN is near nothing.
inline void CheckNear(double got, double expected, double tolerance, const char* what) {
  if (std::abs(got - expected) <= tolerance) return;
  std::fprintf(stderr, "Got %.9g, expected %.9g within %.3g.\n", got, expected, tolerance);
  Check(false, what);
}

template <typename F>
void CheckRefused(const F& f, const char* claim) {
  try {
    f();
  } catch (const std::invalid_argument&) {
    return;
  }
  Check(false, claim);
}

// Calls f(engine) for each instruction set that this processor runs.
template <typename F>
void ForEachEngine(const F& f) {
  for (int i = 0; i <= static_cast<int>(BestInstructionSet()); ++i) {
    instruction_set_in_use = kInstructionSetNames[i];
    f(EngineFor(static_cast<InstructionSet>(i)));
    std::printf("%s passed.\n", kInstructionSetNames[i]);
  }
}

// Only the main thread draws numbers.
inline double Uniform() {
  static std::mt19937 generator(0);
  return generator() * 0x1p-32;
}

inline Floats Random(Size count, double limit = 1) {
  Floats values(count);
  for (float& value : values) value = (2 * Uniform() - 1) * limit;
  return values;
}

// Memory for a result, in which anything that is left unwritten fails its check.
inline Floats Unwritten(Size count) { return Floats(count, NAN); }

// Each request is an allocation of its own, whose ends AddressSanitizer can watch. It is filled
// with NaN, which shows in a result if a kernel reads what it has not written.
class PoisonedArena : public Arena {
 public:
  ~PoisonedArena() override {
    for (void* memory : held_) ::operator delete(memory, kAlignment);
  }

  void* AllocateBytes(Size bytes) override {
    return held_.emplace_back(std::memset(::operator new(bytes, kAlignment), 0xff, bytes));
  }

 private:
  static constexpr std::align_val_t kAlignment{64};

  std::vector<void*> held_;
};

// A workspace with a team and an arena of its own.
struct Resources {
  // A limit far above `seats` lets several of these live at once.
  explicit Resources(int seats, Size limit = 0)
      : team(limit ? limit : seats, limit ? seats * double{1 << 18} : kMuchWork) {
    Check(team.size() == seats, "the team has the seats that the test wants");
  }

  Scratch ScratchFor(const Product& product, Size rows) {
    return {workspace.Allocate<float>(product.ScratchFloats(rows, team.size()))};
  }

  Team team;
  PoisonedArena arena;
  Workspace workspace{team, arena};
};

}  // namespace compressproj::testing
