// A recurrent layer, after the product with its input kernel.
//
// The inputs are that product, then the mask if there is one, and then the initial state if there
// is one. The results are the outputs of all steps in the order computed, then h, and an LSTM's c.
// The state of a stream is h, and an LSTM's c. A layer with an initial state also carries
// whether it has seen a step that is not masked, before which Keras outputs zeros. So its state is
// all zeros only at the start of a sequence, where it reads the initial state.
//
// A *nested* layer has several runs in each row. It goes over time for each of them, with their
// states side by side, or else along the positions of each run.
#include <algorithm>
#include <utility>

#include "model/stages.h"

namespace compressproj {
namespace {

enum class Form { kElman, kLstm, kCoupledLstm, kGru, kResetFirstGru };
constexpr const char* kFormNames[] = {"elman", "lstm", "coupled_lstm", "gru", "reset_first_gru"};

class Recurrent final : public Operation {
 public:
  Recurrent(Loader& loader, bool nested) {
    Reader& reader = loader.reader;
    form_ = reader.OneOf<Form>("cell", kFormNames);
    const Size units = cell_.units = reader.Width("a cell's units");
    const Size gates = gates_ = units * (form_ == Form::kElman ? 1 : form_ == Form::kLstm ? 4 : 3);
    recurrent_ = Stages(loader);
    second_ = Stages(loader);
    cell_.bias = loader.OptionalFloats(gates + (form_ == Form::kGru ? units : 0));
    cell_.gate = loader.ReadFunction();
    cell_.update = loader.ReadFunction();
    cell_.squash = loader.ReadFunction();
    cell_.cap = reader.Float();
    zoneout_ = reader.Float();
    normalization_ = {units, reader.Float(), true};
    gain_ = loader.OptionalFloats(gates);
    shift_ = loader.OptionalFloats(gates);
    reverse_ = reader.Flag("the flag for running backwards");
    masked_ = reader.Flag("the flag for a mask");
    zero_masked_ = reader.Flag("the flag for zeros on masked steps");
    if (nested) {
      runs_ = reader.Width("the runs of a nested cell");
      positions_ = reader.Number("the positions of a nested cell", 0, kMostWidth / runs_);
    }

    const bool lstm = form_ == Form::kLstm || form_ == Form::kCoupledLstm;
    h_ = recurrent_.inputs, c_ = lstm ? units : 0;
    CheckMatrices(gates);
    CheckFile(!loader.inputs.empty(), "a recurrent layer has no inputs");
    const bool sequence = !positions_ || loader.inputs[0].sequence;
    results = {{Cells() * h_, sequence}, {runs_ * h_, sequence && positions_}};
    if (lstm) results.push_back({runs_ * c_, results[1].sequence});
    CheckInputs(loader, gates);
    state_size = positions_ ? 0 : runs_ * RunState();
    work = std::max(recurrent_.work, second_.work) * runs_;
    step_by_step = !positions_;
    if (reverse_ && !positions_) obstacle = "runs backwards";
  }

  Size ScratchFloats(Size batch, const Value* values, int seats) const override {
    const Size count = Count(batch, values);
    return Buffers(*this, count).end +
           std::max(recurrent_.ScratchFloats(count, seats), second_.ScratchFloats(count, seats));
  }

  void Run(const Call& call) const override {
    const Size count = Count(call.batch, call.values), steps = Input(call).steps;
    if (count == 0) return;
    const Buffers buffers(*this, count);
    if (positions_) {
      const Out state{call.scratch + buffers.state, RunState()};
      std::fill_n(state.data, count * state.stride, 0.0f);
      Loop(call, buffers, {count, positions_, positions_, 1, 0, 0, state});
    } else if (runs_ == 1) {
      Loop(call, buffers, {count, steps, steps, 1, 0, 0, call.state});
    } else {
      for (Size b = 0; b < call.batch; ++b) {
        const Out state{call.state[b], RunState()};
        Loop(call, buffers, {count, steps, 1, runs_, b * steps * runs_, b * runs_, state});
      }
    }
  }

 private:
  // The sequences of one loop. A *cell* is the part of a row that one step of one of them has.
  struct Sequences {
    Size count, steps;
    Size spacing, pace;  // The cells from one sequence to the next, and from one step to the next.
    Size first_cell, first;  // Where the first begins, among all cells and among all sequences.
    Out state;

    Size At(Size b, Size step) const { return first_cell + b * spacing + step * pace; }
  };

  // Where the arrays of a step begin in the scratch. The products' own scratch follows them.
  struct Buffers {
    Buffers(const Recurrent& layer, Size batch) {
      const auto take = [&](Size width) {
        return std::exchange(end, end + RoundUp(batch * width, kLine));
      };
      product = take(layer.recurrent_.outputs);
      second_input = take(layer.second_.inputs);
      second_output = take(layer.second_.outputs);
      zeros = take(layer.gain_ && !layer.shift_ ? layer.recurrent_.outputs : 0);
      old_state = take(layer.zoneout_ != 0 ? layer.h_ + layer.c_ : 0);
      state = take(layer.positions_ ? layer.RunState() : 0);
    }

    Size product, second_input, second_output, zeros, old_state, state, end = 0;
  };

  // The second matrix is an LSTM's projection, or the candidate's in a GRU that resets first. That
  // GRU reads the first gates of the first product, and the last gate of the second.
  void CheckMatrices(Size gates) const {
    const Size units = cell_.units, first = recurrent_.outputs, second = second_.outputs;
    bool fit = first == gates && h_ == units && !second_;
    if (c_ && second_) fit = first == gates && second_.inputs == units && second == h_;
    if (form_ == Form::kResetFirstGru) {
      fit = first >= 2 * units && second >= units && h_ == units && second_.inputs == units;
    }
    CheckFile(fit && cell_.bias, "a cell's weights do not fit its units");
    CheckFile((gain_ || !shift_) && (!gain_ || first == gates),
              "a cell's normalisation does not fit");
  }

  void CheckInputs(const Loader& loader, Size gates) {
    std::vector<ValueType> expected{{Cells() * gates, results[0].sequence}};
    if (masked_) expected.push_back({Cells(), results[0].sequence});
    given_state_ = loader.inputs.size() > expected.size();
    if (given_state_) expected.insert(expected.end(), results.begin() + 1, results.end());
    loader.ExpectInputs(expected.size());
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const ValueType given = loader.inputs[i];
      CheckFile(given.width == expected[i].width && given.sequence == expected[i].sequence,
                "an input of a recurrent layer does not fit its cell");
    }
  }

  Size Cells() const { return runs_ * std::max<Size>(positions_, 1); }
  Size RunState() const { return h_ + c_ + given_state_; }

  // The sequences that go through a loop together.
  Size Count(Size batch, const Value* values) const {
    return positions_ ? batch * values[inputs[0]].steps * runs_ : runs_ == 1 ? batch : runs_;
  }

  // The results h and c.
  Out FinalH(const Call& call, const Sequences& s) const {
    return {Result(call, 1).data + s.first * h_, h_};
  }
  Out FinalC(const Call& call, const Sequences& s) const {
    return {Result(call, c_ ? 2 : 1).data + s.first * c_, c_};
  }

  // While the steps run, the state lies in those, whose rows have no gaps. One row stays in place.
  Out H(const Call& call, const Sequences& s) const {
    return s.count == 1 ? Out{s.state.data, h_} : FinalH(call, s);
  }
  Out C(const Call& call, const Sequences& s) const {
    return s.count == 1 ? Out{s.state.data + h_, c_} : FinalC(call, s);
  }

  bool IsReal(const Call& call, Size cell) const {
    return !masked_ || Input(call, 1).data[cell] != 0;
  }

  void Loop(const Call& call, const Buffers& buffers, const Sequences& s) const {
    for (Size b = 0; b < s.count; ++b) ReadState(call, s, b);
    for (Size step = 0; step < s.steps; ++step) {
      const Size time = reverse_ ? s.steps - 1 - step : step;
      Advance(call, buffers, s, time, call.backwards ^ (step % 2));
      for (Size b = 0; b < s.count; ++b) Emit(call, s, b, step, IsReal(call, s.At(b, time)));
    }
    for (Size b = 0; b < s.count; ++b) {
      std::copy_n(H(call, s)[b], h_, s.count == 1 ? FinalH(call, s)[b] : s.state[b]);
      std::copy_n(C(call, s)[b], c_, s.count == 1 ? FinalC(call, s)[b] : s.state[b] + h_);
    }
  }

  void ReadState(const Call& call, const Sequences& s, Size b) const {
    const float* const state = s.state[b];
    const bool given = given_state_ && state[h_ + c_] == 0 &&
                       std::all_of(state, state + h_ + c_, [](float x) { return x == 0; });
    const auto initial = [&](Size field, Size width) {
      return Input(call, 1 + masked_ + field).data + (s.first + b) * width;
    };
    if (!given && s.count == 1) return;
    std::copy_n(given ? initial(0, h_) : state, h_, H(call, s)[b]);
    if (c_) std::copy_n(given ? initial(1, c_) : state + h_, c_, C(call, s)[b]);
  }

  void Advance(const Call& call, const Buffers& buffers, const Sequences& s, Size time,
               bool backwards) const {
    const Kernels& kernels = call.kernels;
    const Size units = cell_.units, batch = s.count;
    float* const scratch = call.scratch;
    const In x{Input(call).data + s.At(0, time) * gates_, s.spacing * gates_};
    const Out h = H(call, s), c = C(call, s),
              product{scratch + buffers.product, recurrent_.outputs};
    const Out inner{scratch + buffers.second_input, units};
    const Out second{scratch + buffers.second_output, second_.outputs};
    const auto multiply = [&](const Stages& stages, Out x, Out y) {
      stages.Run(call.team, batch, x.data, y.data, scratch + buffers.end, backwards);
    };
    // A gain without a shift normalises the input together with the recurrent product.
    float* const zeros = gain_ && !shift_ ? scratch + buffers.zeros : nullptr;
    const auto update = [&](CellStep step, Out state, Out output) {
      const auto some = [&](Size b, Size begin, Size end) {
        if (!IsReal(call, s.At(b, time))) return;
        step(cell_, {zeros ? zeros : x[b], product[b], state[b], output[b]}, begin, end);
      };
      if (call.team.size() == 1) {  // A small cell would take less time than the divisions below.
        for (Size b = 0; b < batch; ++b) some(b, 0, units);
        return;
      }
      const Spans spans{CeilDiv(units, kLine), CeilDiv(call.team.size(), batch)};
      call.team.For(batch * spans.count, [&](Size task, int) {
        const Size span = task % spans.count;
        some(task / spans.count, spans.begin(span) * kLine,
             std::min(units, spans.begin(span + 1) * kLine));
      });
    };

    const Out old_h{scratch + buffers.old_state, h_};
    if (zoneout_ != 0) std::copy_n(c.data, batch * c_, std::copy_n(h.data, batch * h_, old_h.data));
    multiply(recurrent_, h, product);
    if (zeros) std::fill_n(zeros, product.stride, 0.0f);
    for (Size b = 0; zeros && b < batch; ++b) {
      for (Size i = 0; i < product.stride; ++i) product[b][i] += x[b][i];
    }
    for (Size at = 0; gain_ && at < batch * product.stride; at += units) {
      const Size gate = at % product.stride;
      kernels.normalize(normalization_, product.data + at, gain_ + gate,
                        shift_ ? shift_ + gate : nullptr, product.data + at);
    }
    if (masked_ && second_) std::fill_n(inner.data, batch * units, 0.0f);
    if (form_ == Form::kResetFirstGru) {
      update(kernels.gru_reset, h, inner);
      multiply(second_, inner, second);
      update(kernels.gru_after_reset, h, second.At(0, second.stride - units));
    } else if (c_ == 0) {
      update(form_ == Form::kGru ? kernels.gru : kernels.elman, h, h);
    } else {
      update(form_ == Form::kLstm ? kernels.lstm : kernels.coupled_lstm, c, second_ ? inner : h);
      if (second_) multiply(second_, inner, second);
    }
    for (Size b = 0; b < batch; ++b) {
      if (!IsReal(call, s.At(b, time))) continue;
      if (c_ && second_) std::copy_n(second[b], h_, h[b]);
      if (zoneout_ == 0) continue;
      ZoneOut(old_h[b], h[b], h_);
      ZoneOut(old_h[batch] + b * c_, c[b], c_);
    }
  }

  void ZoneOut(const float* old, float* state, Size count) const {
    for (Size i = 0; i < count; ++i) state[i] = zoneout_ * old[i] + (1 - zoneout_) * state[i];
  }

  void Emit(const Call& call, const Sequences& s, Size b, Size step, bool real) const {
    bool zeros = !real && zero_masked_;
    if (given_state_) {
      float& seen = s.state[b][h_ + c_];
      if (real) seen = 1;
      zeros = zeros || seen == 0;
    }
    float* const y = Result(call).data + s.At(b, step) * h_;
    zeros ? std::fill_n(y, h_, 0.0f) : std::copy_n(H(call, s)[b], h_, y);
  }

  Form form_;
  Cell cell_;
  Stages recurrent_, second_;
  Size h_, c_;  // The sizes of the two fields of the state.
  Size gates_, runs_ = 1, positions_ = 0;
  float zoneout_;
  Normalization normalization_;
  const float *gain_, *shift_;
  bool reverse_, masked_, zero_masked_, given_state_;
};

}  // namespace

std::unique_ptr<Operation> LoadRecurrent(Loader& from) {
  return std::make_unique<Recurrent>(from, false);
}
std::unique_ptr<Operation> LoadNestedRecurrent(Loader& from) {
  return std::make_unique<Recurrent>(from, true);
}

}  // namespace compressproj
