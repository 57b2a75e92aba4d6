#include "model/model.h"

#include <algorithm>
#include <numeric>

#include "model/header.h"
#include "model/loader.h"

namespace compressproj {
namespace {

struct OperationKind {
  const char* name;
  Load* load;
};

constexpr OperationKind kKinds[] = {
    {"constant", LoadConstant},   {"unary", LoadUnary},
    {"binary", LoadBinary},       {"gather", LoadGather},
    {"assemble", LoadAssemble},   {"concatenate", LoadConcatenate},
    {"normalize", LoadNormalize}, {"softmax", LoadSoftmax},
    {"reduce", LoadReduce},       {"product", LoadProduct},
    {"stencil", LoadStencil},     {"lookup", LoadLookup},
    {"rfft", LoadRfft},           {"irfft", LoadIrfft},
    {"recurrent", LoadRecurrent}, {"nested_recurrent", LoadNestedRecurrent},
    {"window", LoadWindow},       {"depthwise", LoadDepthwise},
    {"pool", LoadPool},           {"positions", LoadPositions},
    {"cumsum", LoadCumsum},       {"attention", LoadAttention},
    {"pick", LoadPick},           {"slice", LoadSlice},
    {"spread", LoadSpread},       {"join", LoadJoin},
    {"flatten", LoadFlatten},     {"unflatten", LoadUnflatten},
};

constexpr Size kMostState = INT32_MAX, kMostRatio = Size{1} << 20;

const OperationKind& ReadKind(Reader& reader) {
  const std::string_view name = reader.Text();
  for (const OperationKind& kind : kKinds) {
    if (name == kind.name) return kind;
  }
  Reader::FailOnUnknown("operation", name);
}

}  // namespace

Model::Model(std::string_view file, InstructionSet instruction_set, const Int8Kernels& int8_kernels)
    : instruction_set(instruction_set),
      kernels(KernelsFor(instruction_set)),
      int8_kernels(int8_kernels),
      memory_(file.size()),
      matrices_(kernels, int8_kernels, memory_) {
  Reader reader(CheckedBody(file));
  nesting = reader.Text();
  for (Size left = reader.Count("the count of inputs"); left > 0; --left) {
    inputs.emplace_back(reader).value = values.size();
    values.push_back(inputs.back().type());
  }
  matrices_.ReadList(reader);
  for (Size left = reader.Count("the count of operations"); left > 0; --left) ReadOperation(reader);
  for (Size left = reader.Count("the count of outputs"); left > 0; --left) {
    Port& port = outputs.emplace_back(reader);
    const ValueType found = values[port.value = ReadValueNumber(reader)];
    CheckFile(found.width == port.type().width && found.sequence == port.type().sequence,
              "an output does not fit its value");
  }
  CheckFile(!inputs.empty() && !outputs.empty(), "it has no input or no output");
  CheckFile(reader.remaining() == 0, "bytes follow its last output");
  AssignSlots();
  FindObstacle();
  caches_start = cache_size ? RoundUp(state_size, kLine) : state_size;
  state_size = caches_start + cache_size;
}

Size Model::ReadValueNumber(Reader& reader) const {
  return reader.Number("the number of a value", 0, Size(values.size()) - 1);
}

void Model::ReadOperation(Reader& reader) {
  const auto bytes_so_far = [&] { return matrices_.used_bytes() - reader.remaining(); };
  const Size bytes_before = bytes_so_far();
  const OperationKind& kind = ReadKind(reader);
  const std::string_view name = reader.Text();
  Loader loader{reader, kernels, memory_, matrices_, {}};
  std::vector<Size> numbers(reader.Count("the count of an operation's inputs"));
  for (Size& number : numbers) loader.inputs.push_back(values[number = ReadValueNumber(reader)]);

  std::unique_ptr<Operation> operation = kind.load(loader);
  operation->name = name;
  operation->inputs = numbers;
  for (const Size number : numbers) {
    if (values[number].sequence) operation->sequence_inputs.push_back(number);
  }
  operation->first_result = values.size();
  for (const ValueType& result : operation->results) {
    CheckFile(result.width >= 1 && result.width <= kMostWidth, "a value is empty or too wide");
    values.push_back(result);
  }
  if (operation->max_steps && (!bounded || operation->max_steps < bounded->max_steps)) {
    bounded = operation.get(), bounded_state = state_size;
  }
  state_size += operation->state_size;
  cache_size += operation->cache_size;
  CheckFile(state_size + cache_size <= kMostState - kLine, "its state is too large");
  infos.push_back({operation->name.c_str(), kind.name, std::size_t(bytes_so_far() - bytes_before)});
  operations.push_back(std::move(operation));
}

// A slot is free again after the last operation that reads its value.
void Model::AssignSlots() {
  std::vector<Size> readers(values.size()), free[2];  // Sequences have free slots of their own.
  for (const Port& port : outputs) ++readers[port.value];
  for (const auto& operation : operations) {
    for (const Size input : operation->inputs) ++readers[input];
  }
  const auto assign_next = [&] {
    std::vector<Size>& own = free[values[slots.size()].sequence];
    if (own.empty()) own.push_back(slot_count++);
    slots.push_back(own.back());
    own.pop_back();
  };
  const auto release = [&](Size value) { free[values[value].sequence].push_back(slots[value]); };
  while (slots.size() < inputs.size()) assign_next();
  for (const auto& operation : operations) {
    const Size first = operation->first_result, end = first + operation->results.size();
    while (Size(slots.size()) < end) assign_next();
    for (const Size input : operation->inputs) {
      if (--readers[input] == 0) release(input);
    }
    for (Size result = first; result < end; ++result) {
      if (readers[result] == 0) release(result);
    }
  }
}

// A *summary* is made from a sequence, and is none itself. In a stream it is not final before the
// last step, so no sequence may depend on it.
void Model::FindObstacle() {
  std::vector<bool> summary(values.size());
  rates.resize(values.size());
  for (const auto& operation : operations) {
    const auto& given = operation->inputs;
    const bool reads_summary =
        std::any_of(given.begin(), given.end(), [&](Size input) { return summary[input]; });
    const auto& sequences = operation->sequence_inputs;
    const Rate first = sequences.empty() ? Rate{} : rates[sequences[0]];
    const Size above = first.above * operation->rate.above,
               below = first.below * operation->rate.below;
    const Rate rate{above / std::gcd(above, below), below / std::gcd(above, below)};
    const char* found = nullptr;
    if (rate.below <= kMostRatio) step_multiple = std::lcm(step_multiple, rate.below);
    if (std::max({rate.above, rate.below, step_multiple}) > kMostRatio)
      found = "changes the rate too far";
    for (const Size input : sequences) {
      if (rates[input].above == first.above && rates[input].below == first.below) continue;
      found = "combines sequences of different rates";
    }
    if (operation->obstacle) found = operation->obstacle;
    Size value = operation->first_result;
    for (const ValueType& result : operation->results) {
      rates[value] = rate;
      if (result.sequence && reads_summary) found = "reads the end of a whole sequence";
      summary[value++] = !result.sequence && (reads_summary || !sequences.empty());
    }
    if (!found) continue;
    obstacle = "'" + operation->name + "' " + found;
    step_multiple = 1;
    return;
  }
}

}  // namespace compressproj
