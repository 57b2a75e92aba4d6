// What the ops read from the process on each call, so that no graph holds it. loader.py sets it.
#pragma once

#include <atomic>

#include "engine/engine.h"

namespace compressproj {

struct Settings {
  std::atomic<const Engine*> engine{&EngineFor(BestInstructionSet())};
  std::atomic<Size> threads{1};

  // Unless this is negative, all memory that an op takes is first filled with this byte. Tests set
  // it to find what an op reads, or hands back, without having written it.
  std::atomic<int> poison{-1};
};

inline Settings settings;

inline const Engine& ChosenEngine() {
  const Engine* engine = settings.engine;
  if (engine) return *engine;
  throw std::invalid_argument(
      "COMPRESSPROJ_ISA names no instruction set that this processor runs; unset it.");
}

}  // namespace compressproj
