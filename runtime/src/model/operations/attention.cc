// Attention. In a plan of parts, each head of keys has a cache in the state, and a step takes the
// slot of one that no query sees any more. On whole sequences, a cache for all steps is scratch.
#include <algorithm>
#include <cmath>

#include "model/loader.h"
#include "model/position.h"

namespace compressproj {
namespace {

constexpr Size kNoLimit = Size{1} << 60;

class Attention final : public Operation {
 public:
  explicit Attention(Loader& loader) {
    Reader& reader = loader.reader;
    heads_ = reader.Width("the heads of an attention");
    key_heads_ = reader.Width("the heads of an attention's keys");
    head_.key_size = reader.Width("the size of a key");
    head_.value_size = reader.Width("the size of a value");
    head_.scale = reader.Float();
    const Size before = reader.Number("the steps before a query", -1, kMostWidth);
    const Size after = reader.Number("the steps after a query", -1, kMostWidth);
    head_.before = before < 0 ? kNoLimit : before;
    head_.after = after < 0 ? kNoLimit : after;
    head_.cap = reader.Float();
    ReadTables(loader);
    const Size most = reader.Number("the most steps of a stream", 0, kMostWidth);
    ReadInputs(loader);
    results = {{heads_ * head_.value_size, true}};
    work = heads_ * (head_.key_size + head_.value_size) * kLine;

    if (after != 0) {
      obstacle = "attends to later steps";
    } else if (before < 0 && most == 0) {
      obstacle = "has no window, and no max_steps";
    } else {
      max_steps = before < 0 ? most : 0;
      history_ = before < 0 ? most - 1 : before;
      ring_slots_ = RoundUp(history_ + kMostQueries, kLine);
      state_size = kPositionFloats;
      cache_size = key_heads_ * CacheFloats(ring_slots_);
    }
  }

  // The queries may be of another length than the rest.
  Size Steps(const Value* values) const override {
    const Size keys = values[inputs[kKeys]].steps;
    for (std::size_t i = kValues; i < inputs.size(); ++i) {
      const Size steps = values[inputs[i]].steps;
      if (steps != keys) Refuse("has keys of ", keys, " steps, and values or a mask of ", steps);
    }
    return values[inputs[kQueries]].steps;
  }

  Size ScratchFloats(Size, const Value* values, int seats) const override {
    return seats * SeatFloats(values);
  }

  void Run(const Call& call) const override {
    const Size seat_floats = SeatFloats(call.values);
    call.team.For(call.batch * key_heads_, [&](Size task, int seat) {
      RunHead(call, task / key_heads_, task % key_heads_, call.scratch + seat * seat_floats);
    });
    for (Size b = 0; call.caches.data && b < call.batch; ++b) {
      WritePosition(ReadPosition(call.state[b]) + Input(call).steps, call.state[b]);
    }
  }

 private:
  enum { kQueries, kKeys, kValues, kMask };

  void ReadInputs(Loader& loader) {
    const auto& given = loader.inputs;
    masked_ = given.size() > kMask && given[kMask].width == 1;
    loader.ExpectInputs(kMask + masked_);
    for (const ValueType& type : given) CheckFile(type.sequence, "an attention reads no sequence");
    CheckFile(heads_ % key_heads_ == 0, "an attention's heads of keys do not divide its heads");
    const Size widths[] = {heads_ * head_.key_size, key_heads_ * head_.key_size,
                           key_heads_ * head_.value_size};
    for (const int i : {kQueries, kKeys, kValues}) {
      starts_[i] = loader.reader.Number("an attention's first feature", 0, kMostWidth);
      CheckFile(starts_[i] + widths[i] <= given[i].width, "an attention reads past its input");
    }
  }

  // Lays the tables out as Head says.
  void ReadTables(Loader& loader) {
    const Size first = loader.reader.Number("a first distance", -kMostWidth, kMostWidth);
    const StoredFloats keys = loader.reader.Floats(), bias = loader.reader.Floats();
    const Size size = head_.key_size;
    const Size count = keys.count ? keys.count / heads_ / size : bias.count / heads_;
    CheckFile((!keys.count || keys.count == count * heads_ * size) &&
                  (!bias.count || bias.count == count * heads_),
              "the tables of an attention do not fit its heads");
    head_.distances = count, head_.last_distance = first + count - 1;
    const Size padded = RoundUp(count, kLine);
    const auto zeros = [&](Size floats) {
      auto* memory = static_cast<float*>(loader.memory.AllocateBytes(floats * sizeof(float)));
      std::fill_n(memory, floats, 0.0f);
      return memory;
    };
    if (keys.count) relative_keys_ = {zeros(heads_ * padded * size), padded * size};
    if (count) relative_bias_ = {zeros(heads_ * padded), padded};
    for (Size row = 0; row < count * heads_; ++row) {
      const Size head = row % heads_, slot = count - 1 - row / heads_;
      if (bias.count) bias.CopyTo(relative_bias_[head] + slot, row, 1);
      for (Size i = 0; keys.count && i < size; ++i) {
        keys.CopyTo(KeyAt(relative_keys_[head], slot) + i * kLine, row * size + i, 1);
      }
    }
  }

  float* KeyAt(float* keys, Size slot) const {
    return keys + slot / kLine * kLine * head_.key_size + slot % kLine;
  }

  Size CacheFloats(Size slots) const {
    return slots * (head_.key_size + RoundUp(head_.value_size, kLine) + masked_);
  }

  Cache CacheAt(float* keys, Size slots) const {
    const Size stride = RoundUp(head_.value_size, kLine);
    float* const values = keys + slots * head_.key_size;
    return {slots, stride, keys, values, masked_ ? values + slots * stride : nullptr};
  }

  Size WholeSlots(const Value* values) const {
    return RoundUp(std::max<Size>(values[inputs[kKeys]].steps, 1), kLine);
  }

  Size SeatFloats(const Value* values) const {
    const Size slots = WholeSlots(values);
    return CacheFloats(slots) + head_.ScratchFloats(std::max(slots, ring_slots_));
  }

  // Runs the heads of queries that share one head of keys, for one example.
  void RunHead(const Call& call, Size example, Size key_head, float* scratch) const {
    const auto rows = [&](int input, Size feature) {
      const Value& x = Input(call, input);
      return In{x.Row(example, 0) + starts_[input] + feature, x.width};
    };
    const bool streams = call.caches.data;
    const Size slots = streams ? ring_slots_ : WholeSlots(call.values);
    const Cache cache =
        CacheAt(streams ? call.caches[example] + key_head * CacheFloats(slots) : scratch, slots);
    const Size start = streams ? ReadPosition(call.state[example]) : 0;
    const In keys = rows(kKeys, key_head * head_.key_size);
    const In values = rows(kValues, key_head * head_.value_size);
    const auto remember = [&](Size begin, Size end) {
      for (Size step = begin; step < end; ++step) {
        const Size slot = (start + step) % slots;
        float* const key = KeyAt(cache.keys, slot);
        for (Size i = 0; i < head_.key_size; ++i) key[i * kLine] = keys[step][i];
        std::copy_n(values[step], head_.value_size, cache.values + slot * cache.value_stride);
        if (masked_) cache.padded[slot] = *Input(call, kMask).Row(example, step) == 0;
      }
    };

    Head head = head_;
    const Size steps = Input(call).steps, key_steps = Input(call, kKeys).steps;
    if (streams) {
      head.before = history_;
    } else {
      std::fill_n(scratch, CacheFloats(slots), 0.0f);
      scratch += CacheFloats(slots);
      remember(0, key_steps);
    }
    const Value& y = Result(call);
    const Size group = heads_ / key_heads_;
    for (Size step = 0; step < steps; step += kMostQueries) {
      const Size count = std::min(kMostQueries, steps - step);
      if (streams) remember(step, step + count);
      for (Size h = key_head * group; h < (key_head + 1) * group; ++h) {
        head.relative_keys = relative_keys_[h], head.relative_bias = relative_bias_[h];
        const Queries queries{rows(kQueries, h * head.key_size).At(step, 0), count, start + step,
                              start + key_steps};
        const Out out{y.Row(example, step) + h * head.value_size, y.width};
        call.kernels.attend(head, cache, queries, out, scratch);
      }
    }
  }

  Head head_{};
  Size heads_, key_heads_, starts_[3];
  Size history_ = 0, ring_slots_ = 0;  // A stream's query sees `history_` earlier steps at most.
  bool masked_;
  Out relative_keys_{}, relative_bias_{};  // Each has a row for each head.
};

}  // namespace

std::unique_ptr<Operation> LoadAttention(Loader& from) { return std::make_unique<Attention>(from); }

}  // namespace compressproj
