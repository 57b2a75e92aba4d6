// The one kernel behind all four ways to fetch. It computes P panels of V vectors for R rows.
// With kCoded, the weights are codes of four bits.
#pragma once

#include "int8/bytes.h"

namespace compressproj::COMPRESSPROJ_ISA {

template <Reach kReach, int V, int W, bool kCoded = false>
struct PanelKernel {
  static constexpr bool kSharesExcess = kHasSplitDot && kReach == Reach::kAll && !kCoded;
  static constexpr bool kOwnsExcess = kSplitting.of_neighbours && kReach == Reach::kNeighbours;
  static constexpr bool kSplits = kSharesExcess || kOwnsExcess;
  static constexpr std::uint8_t kFlips = kSplits ? kSplitting.flips : 0;

  static constexpr FetchShape kShape{kReach, V * kLanes, kByteDepth, W,
                                     kSplits ? kSplitting.alignment : 1};

  // With few sums, each fetch would wait for the one before it. So some panels go side by side.
  static constexpr int kBundle = kCoded ? 2 : kReach == Reach::kAll ? 1 : 4 / V;

  // This many sums leave enough registers for the rest.
  static constexpr int kMostSums = kRegisters == 32 ? 24 : kSplits ? kRegisters - 4 : 8;
  static constexpr int kMostRows = std::min(8, kMostSums / V);

  static void Multiply(const PackedBytes& packed, Size begin, Size end, const QuantizedRows& x,
                       Out y) {
    Size row = 0;
    for (; row + kMostRows <= x.count; row += kMostRows) {
      Some<kMostRows>(packed, begin, end, x, row, y);
    }
    for (; row + 2 <= x.count; row += 2) Some<2>(packed, begin, end, x, row, y);
    if (row < x.count) Some<1>(packed, begin, end, x, row, y);
  }

 private:
  static constexpr Size kPlaceBytes = kReach == Reach::kOwnPlaces ? sizeof(Bytes) : 0;
  static constexpr Size kFetchBytes = kPlaceBytes + V * sizeof(Bytes) / (1 + kCoded);
  static constexpr Size kStartWords = kReach == Reach::kSharedPlaces ? 2 : 1;

  // The arguments are copies, which no store can alias.
  template <int R>
  [[gnu::flatten, gnu::noinline]] static void Some(PackedBytes packed, Size begin, Size end,
                                                   QuantizedRows x, Size row, Out y) {
    std::int32_t excess[R] = {};  // It is the same for all panels that read the same inputs.
    if constexpr (R <= 2 && kBundle > 1) {
      for (; begin + kBundle <= end; begin += kBundle)
        Panels<kBundle, R>(packed, begin, x, row, excess, y);
    }
    for (Size panel = begin, start = -1, fetches = 0; panel < end; ++panel) {
      if constexpr (kSharesExcess) {
        const FetchedPanel& next = packed.panels[panel];
        if (packed.starts[next.first_fetch] != start || next.fetches != fetches) {
          start = packed.starts[next.first_fetch], fetches = next.fetches;
          for (int r = 0; r < R; ++r) excess[r] = Excess(x.bytes.At(row + r, start), fetches);
        }
      }
      Panels<1, R>(packed, panel, x, row, excess, y);
    }
  }

  static std::int32_t Excess(Rows<const std::int8_t> x, Size fetches) {
    Sums lanes, sums{};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for (const std::int8_t* from = x.data; fetches > 0; fetches -= kLanes, from += sizeof(Bytes)) {
      const Sums more = AddExcess(sums, {Load<Bytes>(from), Load<Bytes>(from + x.stride / 2)});
      sums = lanes < std::int32_t(fetches) ? more : sums;
    }
    std::int32_t total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
    return total;
  }

  template <int P, int R>
  static void Panels(const PackedBytes& packed, Size index, const QuantizedRows& x, Size row,
                     const std::int32_t* excess, Out y) {
    const FetchedPanel& first = packed.panels[index];
    const Rows<const std::int8_t> rows = x.bytes.At(row, 0);
    const Bytes entries = kCoded ? Load<Bytes>(packed.entries) : Bytes{};
    const std::int8_t* next_bytes = packed.bytes + first.first_fetch * kFetchBytes;
    const std::int8_t* const end = next_bytes + first.fetches * (kBundle * kFetchBytes);
    const std::int32_t* next_starts = packed.starts + first.first_fetch * kStartWords;
    Size start = kReach == Reach::kAll ? *next_starts : 0;
    Sums sums[P][R][V], own_excess[P][R] = {};
    Unroll<P>([&](auto p) {
      Unroll<R * V>([&](auto i) {
        sums[p][i / V][i % V] = Load<Sums>(packed.biases + ((index + p) * V + i % V) * kLanes);
        if constexpr (kSharesExcess) sums[p][i / V][i % V] = Sums{} - excess[i / V];
      });
    });
    const auto fetch = [&](auto p) {
      const std::int8_t* const bytes = next_bytes + p * kFetchBytes;
      const std::int32_t* const starts = next_starts + p * kStartWords;
      if constexpr (kReach != Reach::kAll) start = *starts;
      if constexpr (kSplits) {
        Unroll<R>(
            [&](auto r) { AddSplit(rows.At(r, start), bytes, sums[p][r], own_excess[p][r]); });
      } else {
        Bytes w[V];
        Unroll<V>([&](auto v) { w[v] = Weights<v>(bytes + kPlaceBytes, entries); });
        Unroll<R>([&](auto r) {
          const Bytes inputs = Inputs(rows[r] + start, starts + 1, bytes);
          Unroll<V>([&](auto v) { sums[p][r][v] = Dot(sums[p][r][v], inputs, w[v]); });
        });
      }
    };
    for (; next_bytes != end; next_bytes += kBundle * kFetchBytes) {
      Unroll<P>(fetch);
      next_starts += kBundle * kStartWords, start += kByteDepth;
    }
    Unroll<P>([&](auto p) {
      Unroll<R * V>([&](auto i) { sums[p][i / V][i % V] -= own_excess[p][i / V]; });
      Finish<R>(packed, index + p, sums[p], x.scales + row, y.At(row, 0));
    });
  }

  template <int kVector>
  static Bytes Weights(const std::int8_t* bytes, Bytes entries) {
    if constexpr (!kCoded) return Load<Bytes>(bytes + kVector * sizeof(Bytes));
    const Bits codes = Load<Bits>(bytes + kVector / 2 * sizeof(Bytes));
    return Decode(entries, (Bytes)(codes >> kVector % 2 * 4));
  }

  template <int R>
  static void Finish(const PackedBytes& packed, Size index, const Sums (&sums)[R][V],
                     const float* row_scales, Out y) {
    const FetchedPanel& panel = packed.panels[index];
    const float* const scales = packed.scales + index * V * kLanes;
    const std::int32_t* const order = kReach == Reach::kOwnPlaces ? packed.order : nullptr;
    Vec results[R][V];
    Unroll<R * V>([&](auto i) {
      const Vec total = __builtin_convertvector(sums[i / V][i % V], Vec);
      results[i / V][i % V] = total * Load(scales + i % V * kLanes) * row_scales[i / V];
    });
    if (__builtin_expect(panel.outputs == V * kLanes && !order, true)) {
      const Out to = y.At(0, panel.first_output);
      Unroll<R * V>([&](auto i) { Store(to[i / V] + i % V * kLanes, results[i / V][i % V]); });
      return;
    }
    float spilled[R][V * kLanes];
    Unroll<R * V>([&](auto i) { Store(spilled[i / V] + i % V * kLanes, results[i / V][i % V]); });
    for (int r = 0; r < R; ++r) StoreApart(spilled[r], panel, order, y[r]);
  }

  // No register is left for the weights, so each row loads them again.
  static void AddSplit(Rows<const std::int8_t> x, const std::int8_t* bytes, Sums* sums,
                       Sums& excess) {
    const SplitBytes halves{InEveryLane(x.data), InEveryLane(x.data + x.stride / 2)};
    Unroll<V>([&](auto v) { sums[v] = SplitDot(sums[v], halves, bytes + v * sizeof(Bytes)); });
    if constexpr (kOwnsExcess) excess = AddExcess(excess, halves);
  }

  static Bytes Inputs(const std::int8_t* from, const std::int32_t* shared, const std::int8_t* own) {
    if constexpr (kReach == Reach::kSharedPlaces) return Permute<W>(from, InEveryLane(shared));
    if constexpr (kReach == Reach::kOwnPlaces) return Permute<W>(from, Load<Bytes>(own));
    return InEveryLane(from);
  }

  static void StoreApart(const float* results, const FetchedPanel& panel, const std::int32_t* order,
                         float* y) {
    if (!order) {
      std::memcpy(y + panel.first_output, results, panel.outputs * sizeof(float));
    } else if (panel.outputs == kLanes) {
      Unroll<kLanes>([&](auto lane) { y[order[panel.first_output + lane]] = results[lane]; });
    } else {
      for (int i = 0; i < panel.outputs; ++i) y[order[panel.first_output + i]] = results[i];
    }
  }
};

}  // namespace compressproj::COMPRESSPROJ_ISA
