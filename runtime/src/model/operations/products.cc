// Operations that multiply by a matrix, or read its rows.
#include <cmath>

#include "model/stages.h"

namespace compressproj {
namespace {

// y = function(x W + bias), for each run of a row that is as wide as W's inputs.
class Multiply final : public Operation {
 public:
  explicit Multiply(Loader& loader)
      : stages_(loader),
        bias_(loader.OptionalFloats(stages_.outputs)),
        function_(loader.ReadFunction()) {
    CheckFile(bool(stages_), "a product has no stages");
    const ValueType x = loader.OnlyInput();
    runs_ = loader.Runs(stages_.inputs);
    results = {{runs_ * stages_.outputs, x.sequence}};
    work = stages_.work;
  }

  Size ScratchFloats(Size batch, const Value* values, int seats) const override {
    return stages_.ScratchFloats(batch * values[inputs[0]].steps * runs_, seats);
  }

  void Run(const Call& call) const override {
    const Size rows = call.batch * Input(call).steps * runs_;
    if (rows == 0) return;
    const Out y{Result(call).data, stages_.outputs};
    stages_.Run(call.team, rows, Input(call).data, y.data, call.scratch, call.backwards);
    if (!bias_ && function_.kind == Unary::kLinear) return;
    call.team.For(rows, [&](Size row, int) {
      call.kernels.unary(function_, y[row], bias_, y[row], y.stride);
    });
  }

 private:
  const Stages stages_;
  const float* const bias_;
  const Function function_;
  Size runs_;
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
std::unique_ptr<Operation> LoadLookup(Loader& from) { return std::make_unique<Lookup>(from); }

}  // namespace compressproj
