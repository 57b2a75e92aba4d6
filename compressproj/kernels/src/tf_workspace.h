// The threads and the memory that one call of an op lends to the engine.
#pragma once

#include <vector>

#include "base/workspace.h"
#include "tf_call.h"

namespace compressproj {

// The memory is TensorFlow's, whose allocator keeps its pages mapped, which matters at these sizes.
// The threads are not, because TensorFlow's C API does not lend them.
class TfWorkspace : private Arena {
 public:
  TfWorkspace(const Call& call, double work) : call_(call), team_(settings.threads, work) {}

  operator Workspace&() { return workspace_; }

 private:
  void* AllocateBytes(Size bytes) override {
    held_.push_back(call_.Temporary(bytes > 0 ? bytes : 1));
    return Tf().TensorData(held_.back().get());
  }

  void Hold(std::shared_ptr<const void> plan) override { call_.plans.push_back(std::move(plan)); }

  const Call& call_;
  Team team_;
  std::vector<Handle> held_;
  Workspace workspace_{team_, *this};
};

}  // namespace compressproj
