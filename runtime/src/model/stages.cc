#include "model/stages.h"

namespace compressproj {
namespace {

enum class StageKind { kProduct, kSelection, kAffine };
constexpr const char* kStageNames[] = {"product", "selection", "affine"};

// y = (x + shift) * scale, for each feature. It evens out the inputs of a matrix in int8.
class Affine final : public Product {
 public:
  Affine(Size width, const float* shift, const float* scale)
      : width_(width), shift_(shift), scale_(scale) {}

  Size ScratchFloats(Size, int) const override { return 0; }

  void Run(Team&, Size rows, In x, Out y, Scratch&) const override {
    for (Size row = 0; row < rows; ++row) {
      const float* const from = x[row];
      float* __restrict const to = y[row];
      for (Size i = 0; i < width_; ++i) to[i] = (from[i] + shift_[i]) * scale_[i];
    }
  }

 private:
  const Size width_;
  const float *const shift_, *const scale_;
};

PreparedMatrix ReadAffine(Loader& loader) {
  const StoredFloats shift = loader.reader.Floats(), scale = loader.reader.Floats();
  const Size width = shift.count;
  CheckFile(width > 0 && scale.count == width, "an affine stage lacks a scale for each shift");
  return {width, width, width,
          std::make_unique<Affine>(width, loader.Keep(shift), loader.Keep(scale))};
}

}  // namespace

Stages::Stages(Loader& loader) {
  Reader& reader = loader.reader;
  const Size count = reader.Count("the count of stages");
  if (count > 0) outputs = inputs = reader.Width("the inputs of a list of stages");
  for (Size i = 0; i < count; ++i) {
    if (i > 0) widest_between_ = std::max(widest_between_, outputs);
    const auto kind = reader.OneOf<StageKind>("stage", kStageNames);
    if (kind == StageKind::kSelection) {
      stages_.push_back({nullptr, outputs, Selection(loader, {outputs})});
      outputs = stages_.back().selection.outputs();
      continue;
    }
    const PreparedMatrix& matrix = kind == StageKind::kAffine
                                       ? affines_.emplace_back(ReadAffine(loader))
                                       : loader.matrices.ReadProduct(reader);
    const Size runs = outputs / matrix.inputs;
    CheckFile(runs * matrix.inputs == outputs && runs * matrix.outputs <= kMostWidth,
              "a stage does not fit the one before it");
    stages_.push_back({&matrix, runs, {}});
    outputs = runs * matrix.outputs;
    work = std::max(work, runs * matrix.weights);
  }
}

Size Stages::ScratchFloats(Size rows, int seats) const {
  Size most = 0;
  for (const Stage& stage : stages_) {
    if (!stage.matrix || rows == 0) continue;
    most = std::max(most, stage.matrix->product->ScratchFloats(rows * stage.runs, seats));
  }
  return 2 * BufferFloats(rows) + most;
}

void Stages::Run(Team& team, Size rows, const float* x, float* y, float* scratch,
                 bool backwards) const {
  const Size buffer = BufferFloats(rows);
  for (std::size_t i = 0; i < stages_.size(); ++i) {
    const auto& [matrix, runs, selection] = stages_[i];
    float* const to = i + 1 == stages_.size() ? y : scratch + i % 2 * buffer;
    if (matrix) {
      Scratch own{scratch + 2 * buffer, backwards};
      matrix->product->Run(team, rows * runs, {x, matrix->inputs}, {to, matrix->outputs}, own);
    } else {
      selection.Run(rows, {x, runs}, to);
    }
    x = to;
  }
}

}  // namespace compressproj
