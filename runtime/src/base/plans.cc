#include "base/plans.h"

#include <algorithm>
#include <mutex>

namespace compressproj {
namespace {

class HeapArena final : public Arena {
 public:
  void* AllocateBytes(Size bytes) override {
    return held_.emplace_back(new Line[CeilDiv(bytes, sizeof(Line))]).get();
  }

 private:
  struct alignas(64) Line {
    float floats[kLine];
  };

  std::vector<std::unique_ptr<Line[]>> held_;
};

struct KeptPlan {
  std::vector<Size> key;
  std::vector<std::int32_t> index, starts;
  HeapArena arena;
  std::shared_ptr<const void> plan;
};

// It is never destroyed, because an op may still run while the process exits.
class Register {
 public:
  static Register& Get() {
    static Register* const only = new Register;
    return *only;
  }

  std::vector<std::shared_ptr<KeptPlan>> With(const std::vector<Size>& key) {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::vector<std::shared_ptr<KeptPlan>> found;
    for (const auto& each : plans_) {
      if (auto kept = each.lock(); kept && kept->key == key) found.push_back(kept);
    }
    return found;
  }

  void Add(const std::shared_ptr<KeptPlan>& kept) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto is_gone = [](const auto& each) { return each.expired(); };
    plans_.erase(std::remove_if(plans_.begin(), plans_.end(), is_gone), plans_.end());
    plans_.push_back(kept);
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<KeptPlan>> plans_;
};

}  // namespace

std::shared_ptr<const void> FindPlan(Workspace& workspace, const Matrix& matrix,
                                     std::vector<Size> purpose, const MakePlan& make) {
  const bool masked = matrix.kind == Kind::kMasked;
  const Size starts = masked ? 0 : matrix.grid_columns() + 1;
  const Size indices = masked ? matrix.grid_rows() * matrix.words() : matrix.starts[starts - 1];
  std::vector<Size> key = std::move(purpose);
  key.insert(key.end(), {starts, indices, matrix.inputs, matrix.outputs, matrix.groups,
                         matrix.height, matrix.width});
  const auto held = [&](const std::shared_ptr<KeptPlan>& kept) {
    workspace.arena.Hold(kept);
    return std::shared_ptr<const void>(kept, kept->plan.get());
  };
  for (const auto& kept : Register::Get().With(key)) {
    if (std::equal(kept->index.begin(), kept->index.end(), matrix.index) &&
        std::equal(kept->starts.begin(), kept->starts.end(), matrix.starts)) {
      return held(kept);
    }
  }
  const auto kept = std::make_shared<KeptPlan>();
  kept->key = key;
  kept->index.assign(matrix.index, matrix.index + indices);
  kept->starts.assign(matrix.starts, matrix.starts + starts);
  HeapArena for_work;
  Workspace lasting{workspace.team, kept->arena}, passing{workspace.team, for_work};
  kept->plan = make(lasting, passing);
  Register::Get().Add(kept);
  return held(kept);
}

}  // namespace compressproj
