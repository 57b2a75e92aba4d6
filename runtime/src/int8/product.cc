#include "int8/product.h"

#include <cstring>

namespace compressproj {
namespace {

constexpr Size kLineBytes = 64;
constexpr Size kChunkBytes = 128 << 10;  // The quantized rows that go through the weights together.
constexpr Size kFewestChunkRows = 24, kMostChunkRows = 96;

// The weights of a task. Many rows read them again and again from the first-level cache. One row
// reads long runs best, but gains from the turns of Scratch, which go task by task.
constexpr Size kManyRowsTaskBytes = 24 << 10, kOneRowTaskBytes = 128 << 10;

// An odd number of cache lines spreads the rows over the cache's sets.
Size RowBytes(Size bytes) { return (CeilDiv(bytes, kLineBytes) | 1) * kLineBytes; }

template <typename T>
T* Zeros(Workspace& workspace, Size count) {
  T* items = workspace.Allocate<T>(count);
  std::fill_n(items, count, T{});
  return items;
}

// The values that the weights of the full matrix take. If 0 is among them, it comes first.
std::vector<std::int8_t> Entries(const Columns& columns) {
  bool seen[256] = {Size(columns.weights.size()) < columns.inputs * columns.outputs};
  for (const float weight : columns.weights) seen[std::uint8_t(int(weight))] = true;
  std::vector<std::int8_t> entries;
  for (int byte = 0; byte < 256; ++byte) {
    if (seen[byte]) entries.push_back(std::int8_t(byte));
  }
  return entries;
}

// The plan's panels, as they lie in memory. They are sorted by length, so they need little padding.
std::vector<FetchedPanel> Bundled(std::vector<FetchedPanel> panels, Size bundle) {
  const Size count = panels.size();
  for (Size first = 0, fetch = 0; first < count; first += bundle) {
    const Size end = std::min(count, first + bundle), longest = panels[end - 1].fetches;
    for (Size i = first; i < end; ++i) {
      panels[i].first_fetch = fetch + i - first;
      panels[i].fetches = longest;
    }
    fetch += bundle * longest;
  }
  return panels;
}

}  // namespace

const Int8Kernel& CheapestKernel(const Int8Kernels& kernels, const Columns& columns) {
  const Int8Kernel* best = nullptr;
  double least = std::numeric_limits<double>::infinity();
  for (const Int8Kernel& kernel : kernels.kernels) {
    const double with_full_lanes = kernel.cost * columns.weights.size() / kByteDepth;
    if (with_full_lanes >= least) continue;
    const double cost = kernel.cost * kernel.shape.lanes * FetchPlan(columns, kernel.shape).cost();
    if (cost < least) least = cost, best = &kernel;
  }
  const Size places = columns.inputs * columns.outputs;
  const bool may_code =
      places >= kernels.fewest_coded_weights && least >= kernels.coded.cost * places / kByteDepth;
  return may_code && Size(Entries(columns).size()) <= kCodes ? kernels.coded : *best;
}

Int8Product::Int8Product(Workspace& workspace, const Int8Kernels& kernels, const Int8Kernel& kernel,
                         const Columns& columns, const float* scales)
    : kernels_(kernels),
      kernel_(kernel),
      inputs_(columns.inputs),
      row_bytes_(RowBytes(kernel.splits ? 2 * RoundUp(inputs_, kLineBytes) : inputs_)),
      chunk_rows_(std::clamp(kChunkBytes / row_bytes_ / kFewestChunkRows * kFewestChunkRows,
                             kFewestChunkRows, kMostChunkRows)) {
  const auto entries = kernel.coded ? Entries(columns) : std::vector<std::int8_t>{0};
  Pack(workspace, FetchPlan(columns, kernel.shape), entries, scales);
}

// A place without a weight holds the first entry. Unless that is 0, the matrix has no zeros, so
// such places lie past the last input, where the quantized rows have zeros.
void Int8Product::Pack(Workspace& workspace, const FetchPlan& plan,
                       const std::vector<std::int8_t>& entries, const float* scales) {
  const Size lanes = plan.shape.lanes;
  const Size place_bytes = plan.shape.reach == Reach::kOwnPlaces ? lanes * kByteDepth : 0;
  const Size fetch_bytes = place_bytes + lanes * kByteDepth / (1 + kernel_.coded);
  const Size start_words = plan.shape.reach == Reach::kSharedPlaces ? 2 : 1;
  std::vector<FetchedPanel> panels = plan.panels;
  if (kernel_.coded) {
    for (FetchedPanel& panel : panels) panel.fetches = CeilDiv(inputs_, kByteDepth);
  }
  panels = Bundled(std::move(panels), kernel_.bundle);
  const Size fetches = panels.back().first_fetch + panels.back().fetches * kernel_.bundle;
  panels_ = panels.size();
  weight_bytes_ = fetches * fetch_bytes;
  auto* const bytes = Zeros<std::int8_t>(workspace, weight_bytes_);
  auto* const starts = Zeros<std::int32_t>(workspace, (fetches + 1) * start_words);
  auto* const biases = Zeros<std::int32_t>(workspace, panels_ * lanes);
  auto* const lane_scales = Zeros<float>(workspace, panels_ * lanes);
  auto* const repeated = workspace.Allocate<std::int8_t>(kLineBytes);
  for (Size i = 0; i < kLineBytes; ++i) repeated[i] = entries[i % kCodes % entries.size()];
  std::uint8_t code_of[256] = {};
  for (std::size_t code = 0; code < entries.size(); ++code) {
    code_of[std::uint8_t(entries[code])] = code;
  }
  for (Size i = 0; i < panels_; ++i) {
    const FetchedPanel& panel = plan.panels[i];
    for (int lane = 0; lane < panel.outputs; ++lane) {
      lane_scales[i * lanes + lane] = scales[plan.OutputOf(panel, lane)];
      biases[i * lanes + lane] =
          -kernels_.input_offset * entries[0] * panels[i].fetches * kByteDepth;
    }
    const auto located = [&](Size number) {
      return panels[i].first_fetch + number * kernel_.bundle;
    };
    Size fetch = 0, first_input = 0;
    const auto start = [&](Size number, Size input) {
      fetch = located(number - panel.first_fetch), first_input = input;
      if (!kernel_.coded) starts[fetch * start_words] = input;
    };
    const auto put = [&](Size, int lane, int depth, Size place, float weight) {
      biases[i * lanes + lane] -= kernels_.input_offset * (int(weight) - entries[0]);
      if (kernel_.coded) {
        const Size input = first_input + place, vector = lane / kernels_.lanes;
        const Size word = vector / 2 * kernels_.lanes + lane % kernels_.lanes;
        bytes[located(input / kByteDepth) * fetch_bytes + word * kByteDepth + input % kByteDepth] |=
            code_of[std::uint8_t(int(weight))] << vector % 2 * 4;
        return;
      }
      std::int8_t* const own = bytes + fetch * fetch_bytes + lane * kByteDepth + depth;
      if (place_bytes) *own = std::int8_t(place);
      if (start_words == 2) reinterpret_cast<std::uint8_t*>(starts + 2 * fetch + 1)[depth] = place;
      own[place_bytes] = std::int8_t(weight);
    };
    plan.Walk(panel, start, put);
  }
  for (Size i = 0; kernel_.flips && i < weight_bytes_; i += 2) bytes[i] ^= kernel_.flips;
  const std::int32_t* order = plan.order.empty() ? nullptr : workspace.Keep(plan.order);
  packed_ = {workspace.Keep(panels), bytes, starts, biases, lane_scales, order, repeated};
}

// The scratch holds the scales of a chunk's rows, and then the rows.
Size Int8Product::ScratchFloats(Size rows, int) const {
  return kMostChunkRows +
         (std::min(rows, chunk_rows_) * row_bytes_ + kWidestWindow) / sizeof(float);
}

void Int8Product::Run(Team& team, Size rows, In x, Out y, Scratch& scratch) const {
  float* const scales = scratch.floats;
  const Rows<std::int8_t> bytes{reinterpret_cast<std::int8_t*>(scales + kMostChunkRows),
                                row_bytes_};
  const Size tasks = std::max<Size>(
      weight_bytes_ / (rows == 1 ? kOneRowTaskBytes : kManyRowsTaskBytes), 4 * team.size() - 3);
  const Size task_panels = tasks == 1 ? panels_ : RoundUp(CeilDiv(panels_, tasks), kernel_.bundle);
  for (Size first = 0; first < rows; first += chunk_rows_) {
    const QuantizedRows chunk{bytes, scales, std::min(chunk_rows_, rows - first)};
    for (Size row = 0; row < chunk.count; ++row) {
      std::int8_t* const second = kernel_.splits ? bytes[row] + row_bytes_ / 2 : nullptr;
      scales[row] = kernels_.quantize(x[first + row], inputs_, bytes[row], second);
    }
    const auto multiply = [&](Size task, int) {
      const Size begin = task * task_panels, end = std::min(panels_, begin + task_panels);
      kernel_.multiply(packed_, begin, end, chunk, y.At(first, 0));
    };
    team.For(tasks == 1 ? 1 : CeilDiv(panels_, task_panels), multiply, scratch.Turn());
  }
}

}  // namespace compressproj
