// Operations that move whole steps.
#include <algorithm>

#include "model/loader.h"

namespace compressproj {
namespace {

Size ReadIndex(Loader& loader) { return loader.reader.Number("a step", INT32_MIN, INT32_MAX); }

// x[:, index], as in Python.
class Pick final : public Operation {
 public:
  explicit Pick(Loader& loader) : index_(ReadIndex(loader)) {
    results = {{loader.OnlySequence().width, false}};
    if (index_ != -1) obstacle = "picks a step other than the last";
  }

  Size Steps(const Value* values) const override {
    const Size steps = values[inputs[0]].steps, least = index_ < 0 ? -index_ : index_ + 1;
    if (steps < least)
      Refuse("needs at least ", least, least > 1 ? " steps" : " step", ", got ", steps);
    return steps;
  }

  void Run(const Call& call) const override {
    const Value& x = Input(call);
    for (Size b = 0; b < call.batch; ++b) {
      std::copy_n(x.Row(b, index_ < 0 ? x.steps + index_ : index_), x.width,
                  Result(call).Row(b, 0));
    }
  }

 private:
  const Size index_;
};

// x[:, start:stop:stride], as in Python.
class Slice final : public Operation {
 public:
  explicit Slice(Loader& loader)
      : start_(ReadIndex(loader)), stop_(ReadIndex(loader)), stride_(ReadIndex(loader)) {
    CheckFile(stride_ != 0, "a slice has a stride of 0");
    results = {loader.OnlySequence()};
    obstacle = stride_ < 0 ? "runs backwards" : "slices the steps";
  }

  Size Steps(const Value* values) const override {
    const Size steps = values[inputs[0]].steps, span = Place(stop_, steps) - Place(start_, steps);
    return CeilDiv(std::max<Size>(stride_ < 0 ? -span : span, 0), std::abs(stride_));
  }

  void Run(const Call& call) const override {
    const Value &x = Input(call), &y = Result(call);
    for (Size b = 0; b < call.batch; ++b) {
      for (Size step = 0; step < y.steps; ++step) {
        std::copy_n(x.Row(b, Place(start_, x.steps) + step * stride_), x.width, y.Row(b, step));
      }
    }
  }

 private:
  Size Place(Size index, Size steps) const {
    const Size shift = stride_ < 0;
    return std::clamp(index < 0 ? index + steps : index, -shift, steps - shift);
  }

  const Size start_, stop_, stride_;
};

// Cuts each row into several steps.
class Spread final : public Operation {
 public:
  explicit Spread(Loader& loader) {
    loader.OnlySequence();
    rate.above = loader.reader.Width("the count of a spread");
    results = {{loader.Runs(rate.above), true}};
  }

  Size Steps(const Value* values) const override { return values[inputs[0]].steps * rate.above; }

  void Run(const Call& call) const override {
    std::copy(Input(call).data, Input(call).Row(call.batch, 0), Result(call).data);
  }
};

// Puts sequences one after the other.
class Join final : public Operation {
 public:
  explicit Join(Loader& loader) {
    CheckFile(!loader.inputs.empty(), "a join has no inputs");
    results = {{loader.inputs[0].width, true}};
    for (const ValueType& part : loader.inputs) {
      CheckFile(part.sequence && part.width == results[0].width, "the parts of a join differ");
    }
    obstacle = "joins sequences in time";
  }

  Size Steps(const Value* values) const override {
    Size steps = 0;
    for (const Size input : inputs) steps += values[input].steps;
    return steps;
  }

  void Run(const Call& call) const override {
    float* y = Result(call).data;
    for (Size b = 0; b < call.batch; ++b) {
      for (const Size input : inputs) {
        const Value& x = call.values[input];
        y = std::copy(x.Row(b, 0), x.Row(b + 1, 0), y);
      }
    }
  }
};

// Makes one row of a sequence of a fixed length, or else such a sequence of one row.
class Regroup final : public Operation {
 public:
  Regroup(Loader& loader, bool flatten)
      : steps_(loader.reader.Width("a fixed number of steps")), flatten_(flatten) {
    const ValueType x = loader.OnlyInput();
    CheckFile(x.sequence == flatten, "a row and a sequence are mixed up");
    results = {{flatten ? x.width * steps_ : loader.Runs(steps_), !flatten}};
    obstacle = "needs a fixed number of steps";
  }

  Size Steps(const Value* values) const override {
    const Size steps = values[inputs[0]].steps;
    if (flatten_ && steps != steps_) Refuse("needs exactly ", steps_, " steps, got ", steps);
    return steps_;
  }

  void Run(const Call& call) const override {
    std::copy(Input(call).data, Input(call).Row(call.batch, 0), Result(call).data);
  }

 private:
  const Size steps_;
  const bool flatten_;
};

}  // namespace

std::unique_ptr<Operation> LoadPick(Loader& from) { return std::make_unique<Pick>(from); }
std::unique_ptr<Operation> LoadSlice(Loader& from) { return std::make_unique<Slice>(from); }
std::unique_ptr<Operation> LoadSpread(Loader& from) { return std::make_unique<Spread>(from); }
std::unique_ptr<Operation> LoadJoin(Loader& from) { return std::make_unique<Join>(from); }
std::unique_ptr<Operation> LoadFlatten(Loader& from) {
  return std::make_unique<Regroup>(from, true);
}
std::unique_ptr<Operation> LoadUnflatten(Loader& from) {
  return std::make_unique<Regroup>(from, false);
}

}  // namespace compressproj
