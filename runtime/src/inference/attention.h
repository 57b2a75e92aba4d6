// One head of attention, for a few neighbouring queries: their scores, a softmax, and the mean of
// the values. kernels.h has the layout of the keys and the values.
#pragma once

#include "inference/statistics.h"

namespace compressproj::COMPRESSPROJ_ISA {

// A matrix whose columns come in blocks of kLine.
struct Blocks {
  const float* data;
  Size row_stride, block_stride;
};

// c = a b, or c += a b, for R rows and B blocks.
template <int R, int B>
[[gnu::flatten, gnu::noinline]] void MultiplyBlocks(In a, Size depth, Blocks b, bool add, Out c) {
  constexpr int kInBlock = kLine / kLanes, V = B * kInBlock;
  Vec sums[R][V] = {};
  if (add) Unroll<R * V>([&](auto i) { sums[i / V][i % V] = Load(c[i / V] + i % V * kLanes); });
  for (Size k = 0; k < depth; ++k, b.data += b.row_stride) {
    Unroll<R * V>([&](auto i) {
      constexpr int r = i / V, v = i % V;
      sums[r][v] += a[r][k] * Load(b.data + v / kInBlock * b.block_stride + v % kInBlock * kLanes);
    });
  }
  Unroll<R * V>([&](auto i) { Store(c[i / V] + i % V * kLanes, sums[i / V][i % V]); });
}

inline void MultiplyBlocks(Size rows, In a, Size depth, Blocks b, Size blocks, bool add, Out c) {
  constexpr int kMostSums = kRegisters * 3 / 4 * kLanes / kLine;  // In whole blocks.
  constexpr int kMostRows = std::min<int>(kMostQueries, kMostSums);
  for (Size row = 0; row < rows; row += kMostRows) {
    WithConstant<kMostRows>(std::min<Size>(kMostRows, rows - row), [&](auto r) {
      constexpr int kRows = r, kMostBlocks = std::min(6, kMostSums / kRows);
      for (Size block = 0; block < blocks; block += kMostBlocks) {
        const Blocks some{b.data + block * b.block_stride, b.row_stride, b.block_stride};
        WithConstant<kMostBlocks>(std::min<Size>(kMostBlocks, blocks - block), [&](auto count) {
          MultiplyBlocks<kRows, count>(a.At(row, 0), depth, some, add, c.At(row, block * kLine));
        });
      }
    });
  }
}

// Calls f(steps after `begin`, slot, count) for the stretches of slots that hold those steps.
template <typename F>
inline void ForStretches(const Cache& cache, Size begin, Size end, const F& f) {
  for (Size done = 0, slot = begin % cache.slots; done < end - begin; slot = 0) {
    const Size count = std::min(end - begin - done, cache.slots - slot);
    f(done, slot, count);
    done += count;
  }
}

// Adds to each score the term of its distance. scores[i] takes terms[i - first], within the ends.
inline void AddByDistance(const float* terms, Size distances, Size first, Size count,
                          float* scores) {
  const Size begin = std::clamp<Size>(first, 0, count);
  const Size end = std::clamp<Size>(first + distances, 0, count);
  for (Size i = 0; i < begin; ++i) scores[i] += terms[0];
  if (begin < end) Add(terms + (begin - first), 0, end - begin, scores + begin);
  for (Size i = end; i < count; ++i) scores[i] += terms[distances - 1];
}

// Turns `count` scores into weights, of which only those from `begin` to `end` that are not padded
// are above 0. Returns what divides them by their sum, or 0 if there are none.
inline float Weigh(float* scores, Size count, Size begin, Size end, const float* padded,
                   float cap) {
  Bits lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  lanes -= std::uint32_t(begin);
  Vec tops = Splat(-INFINITY);
  for (Size i = 0; i < count; i += kLanes, lanes += kLanes) {
    Vec score = Load(scores + i);
    if (cap != 0) score = cap * Tanh(score * (1 / cap));
    score = lanes < std::uint32_t(end - begin) ? score : Splat(-INFINITY);
    if (padded) score = Load(padded + i) == 0.0f ? score : Splat(-INFINITY);
    Store(scores + i, score);
    tops = score > tops ? score : tops;
  }
  const float top = FoldLanes(tops, [](Vec a, Vec b) { return a > b ? a : b; });
  const float shift = top == -INFINITY ? 0 : top;
  Vec sums{};
  for (Size i = 0; i < count; i += kLanes) {
    const Vec weight = Exp(Load(scores + i) - shift);
    Store(scores + i, weight);
    sums += weight;
  }
  const float sum = FoldLanes(sums, [](Vec a, Vec b) { return a + b; });
  return sum == 0 ? 0 : 1 / sum;
}

inline void Attend(const Head& head, const Cache& cache, const Queries& queries, Out y,
                   float* scratch) {
  const Size rows = queries.count;
  const auto first_key = [&](Size row) {
    return std::clamp<Size>(queries.position + row - head.before, 0, queries.keys);
  };
  const auto end_key = [&](Size row) {
    return std::min(queries.position + row + head.after + 1, queries.keys);
  };
  // The scores are those of the whole blocks around the keys that any of the queries sees.
  const Size begin = first_key(0), end = end_key(rows - 1), origin = begin / kLine * kLine;
  const Size width = RoundUp(end, kLine) - origin, distances = RoundUp(head.distances, kLine);
  const Out scaled{scratch, RoundUp(head.key_size, kLine)}, means{scaled[rows], cache.value_stride};
  const Out terms{means[rows], distances}, scores{terms[rows], width};
  float* const padded = cache.padded ? scores[rows] : nullptr;

  for (Size row = 0; row < rows; ++row) {
    ForVectors(0, head.key_size, [&](Size i, auto n) {
      Store(scaled[row] + i, Load(queries.rows[row] + i, n) * head.scale);
    });
  }
  const Size block_floats = head.key_size * kLine;
  ForStretches(cache, origin, origin + width, [&](Size at, Size slot, Size count) {
    const Blocks keys{cache.keys + slot * head.key_size, kLine, block_floats};
    MultiplyBlocks(rows, scaled, head.key_size, keys, count / kLine, false, scores.At(0, at));
    if (padded) Copy(cache.padded + slot, count, padded + at);
  });
  if (distances) {
    for (Size row = 0; row < rows; ++row) Copy(head.relative_bias, distances, terms[row]);
    const Blocks keys{head.relative_keys, kLine, block_floats};
    if (keys.data)
      MultiplyBlocks(rows, scaled, head.key_size, keys, distances / kLine, true, terms);
  }

  float factors[kMostQueries];
  for (Size row = 0; row < rows; ++row) {
    const Size farthest = queries.position + row - head.last_distance - origin;
    if (distances) AddByDistance(terms[row], head.distances, farthest, width, scores[row]);
    factors[row] =
        Weigh(scores[row], width, first_key(row) - origin, end_key(row) - origin, padded, head.cap);
  }

  if (begin == end) Zero(means.data, rows * means.stride);
  ForStretches(cache, begin, end, [&](Size at, Size slot, Size count) {
    const Blocks values{cache.values + slot * cache.value_stride, cache.value_stride, kLine};
    MultiplyBlocks(rows, scores.At(0, begin - origin + at), count, values,
                   cache.value_stride / kLine, at > 0, means);
  });
  for (Size row = 0; row < rows; ++row) {
    ForVectors(0, head.value_size,
               [&](Size i, auto n) { Store(y[row] + i, Load(means[row] + i) * factors[row], n); });
  }
}

}  // namespace compressproj::COMPRESSPROJ_ISA
