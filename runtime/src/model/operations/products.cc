// Operations that multiply by weights, or read the rows of a matrix.
#include <algorithm>
#include <cmath>

#include "model/stages.h"

namespace compressproj {
namespace {

// y = function(x W + bias), for each run of a row that is as wide as W's inputs.
class Multiply final : public Operation {
 public:
  explicit Multiply(Loader& loader) : stages_(loader) {
    CheckFile(bool(stages_), "a product has no stages");
    const ValueType x = loader.OnlyInput();
    runs_ = loader.Runs(stages_.inputs);
    results = {{runs_ * stages_.outputs, x.sequence}};
    work = stages_.work * runs_;
    span_ = std::clamp<Size>(kSpan / stages_.outputs, 1, runs_) * stages_.outputs;
    if (const float* bias = loader.OptionalFloats(stages_.outputs)) {
      bias_ = static_cast<float*>(loader.memory.AllocateBytes(span_ * sizeof(float)));
      for (Size i = 0; i < span_; ++i) bias_[i] = bias[i % stages_.outputs];
    }
    function_ = loader.ReadFunction();
  }

  Size ScratchFloats(Size batch, const Value* values, int seats) const override {
    return stages_.ScratchFloats(batch * values[inputs[0]].steps * runs_, seats);
  }

  void Run(const Call& call) const override {
    const Size rows = call.batch * Input(call).steps * runs_;
    if (rows == 0) return;
    float* const y = Result(call).data;
    stages_.Run(call.team, rows, Input(call).data, y, call.scratch, call.backwards);
    if (!bias_ && function_.kind == Unary::kLinear) return;
    const Size count = rows * stages_.outputs;
    call.team.For(count == span_ ? 1 : CeilDiv(count, span_), [&](Size span, int) {
      float* const own = y + span * span_;
      call.kernels.unary(function_, own, bias_, own, std::min(span_, count - span * span_));
    });
  }

 private:
  static constexpr Size kSpan = 2048;

  const Stages stages_;
  Size runs_, span_;  // Short runs get their bias and function together, a span at a time.
  float* bias_ = nullptr;
  Function function_;
};

// A depthwise convolution inside each row.
class Convolve final : public Operation {
 public:
  explicit Convolve(Loader& loader) {
    const ValueType x = loader.OnlyInput();
    const Size channels = loader.reader.Width("the channels of a stencil");
    const StoredNumbers starts = loader.reader.Numbers();
    const StoredFloats kernel = loader.reader.Floats();
    const Size taps = kernel.count / channels;
    CheckFile(taps > 0 && taps * channels == kernel.count && starts.count % taps == 0,
              "a stencil's kernel does not fit its table");
    starts_ = loader.memory.Zeros<std::int32_t>(starts.count);
    for (Size i = 0; i < starts.count; ++i) {
      CheckFile(starts[i] == 0 || starts[i] - 1 + channels <= x.width,
                "a stencil reads outside its input");
      starts_[i] = starts[i] - 1;
    }
    stencil_ = {starts.count / taps,
                taps,
                channels,
                starts_.data(),
                loader.Keep(kernel),
                loader.OptionalFloats(channels)};
    function_ = loader.ReadFunction();
    results = {{stencil_.positions * channels, x.sequence}};
  }

  void Run(const Call& call) const override {
    const Value &x = Input(call), &y = Result(call);
    for (Size row = 0; row < call.batch * x.steps; ++row) {
      call.kernels.stencil(stencil_, x.Row(0, row), y.Row(0, row));
      if (function_.kind == Unary::kLinear) continue;
      call.kernels.unary(function_, y.Row(0, row), nullptr, y.Row(0, row), y.width);
    }
  }

 private:
  std::vector<std::int32_t> starts_;
  Stencil stencil_;
  Function function_;
};

// As in Keras, a negative id counts from the end, and a float loses its fraction.
class Lookup final : public Operation {
 public:
  explicit Lookup(Loader& loader) : table_(loader.matrices.ReadTable(loader.reader)) {
    const ValueType ids = loader.OnlyInput();
    results = {{ids.width * table_.width, ids.sequence}};
    may_fail = true;
  }

  void Run(const Call& call) const override {
    const Value& ids = Input(call);
    const Size rows = table_.rows;
    for (Size i = 0; i < call.batch * ids.steps * ids.width; ++i) {
      const float id = std::trunc(ids.data[i]);
      if (!(id >= -rows && id < rows)) {
        Refuse("has ids from 0 to ", rows - 1, ", got ",
               std::abs(id) < 1e18 ? std::to_string(Size(id)) : std::to_string(id));
      }
      table_.CopyRow(id < 0 ? Size(id) + rows : Size(id), Result(call).data + i * table_.width);
    }
  }

 private:
  const Table& table_;
};

}  // namespace

std::unique_ptr<Operation> LoadProduct(Loader& from) { return std::make_unique<Multiply>(from); }
std::unique_ptr<Operation> LoadStencil(Loader& from) { return std::make_unique<Convolve>(from); }
std::unique_ptr<Operation> LoadLookup(Loader& from) { return std::make_unique<Lookup>(from); }

}  // namespace compressproj
