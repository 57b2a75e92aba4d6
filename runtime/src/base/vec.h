// The vector type of the instruction set that is being compiled, and operations on it.
// A vector holds kLanes floats, one in each *lane*.
//
// All code that uses vectors is compiled once for each instruction set, into the namespace that
// COMPRESSPROJ_ISA names. The namespaces keep the linker from taking one build for another.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "base/sizes.h"

namespace compressproj::COMPRESSPROJ_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#elif defined(__wasm__)
constexpr int kLanes = 4, kRegisters = 12;  // On x86-64, the engine keeps the others for itself.
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

template <int N>
struct VectorOf {
  typedef float Type __attribute__((vector_size(4 * N)));
};
using Vec = VectorOf<kLanes>::Type;
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));

// clang flattens a kernel only one call deep. Any f that it then left out of line would keep the
// kernel's sums in memory.
template <typename F, int... I>
#if defined(__clang__)
[[gnu::flatten]]
#endif
[[gnu::always_inline]] inline void Unrolled(const F& f, std::integer_sequence<int, I...>) {
  (f(std::integral_constant<int, I>{}), ...);
}

// Calls f(0) to f(N - 1) with constants, so that arrays indexed by them stay in registers.
template <int N, typename F>
[[gnu::always_inline]] inline void Unroll(const F& f) {
  Unrolled(f, std::make_integer_sequence<int, N>{});
}

// Calls f(n) with n as a constant, for 1 <= n <= N.
template <int N, typename F>
inline void WithConstant(Size n, const F& f) {
  Unroll<N>([&](auto i) {
    if (n == i + 1) f(std::integral_constant<int, i + 1>{});
  });
}

inline Vec Splat(float x) { return x - Vec{}; }

template <typename V = Vec>
inline V Load(const void* p) {
  V v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

inline void Store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

// These touch only the first `count` floats, which may be none or more than a vector.
inline Vec Load(const float* p, Size count) {
  if (count >= kLanes) return Load(p);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << std::max<Size>(count, 0)) - 1, p);
#else
  float lanes[kLanes] = {};
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) lanes[i] = p[i];
  }
  return Load(lanes);
#endif
}

inline void Store(float* p, Vec v, Size count) {
  if (count >= kLanes) return Store(p, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(p, (1u << std::max<Size>(count, 0)) - 1, v);
#else
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) p[i] = v[i];
  }
#endif
}

// Calls f(first, count) for each vector; `count` is a constant for all but a last, partial one.
template <typename F>
inline void ForVectors(Size begin, Size end, const F& f) {
  Size u = begin;
  for (; u + kLanes <= end; u += kLanes) f(u, std::integral_constant<Size, kLanes>{});
  if (u < end) f(u, end - u);
}

inline void Add(float* p, Vec v, Size count) { Store(p, Load(p, count) + v, count); }

inline void Add(const float* from, Size begin, Size end, float* to) {
  ForVectors(begin, end, [&](Size u, auto n) { Add(to + u, Load(from + u, n), n); });
}

inline void Zero(float* p, Size count) { std::fill_n(p, count, 0.0f); }
inline void Copy(const float* from, Size count, float* to) { std::copy_n(from, count, to); }

// Fetches a line into the second-level cache. The address need not be valid.
inline void Prefetch(const void* base, Size floats = 0) {
  const auto address = reinterpret_cast<std::uintptr_t>(base) + 4 * floats;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  asm volatile("");  // GCC drops a function or a loop that does nothing but prefetch.
}

template <int... I>
inline Bits LaneBits(std::integer_sequence<int, I...>) {
  return Bits{(1u << I)...};
}

// Takes a lane from `set` if its bit is set, and else from `clear`.
inline Vec Select(std::uint32_t bits, Vec set, Vec clear) {
  return (LaneBits(std::make_integer_sequence<int, kLanes>{}) & bits) != 0 ? set : clear;
}

// Zeroes the lanes whose bit is clear.
inline Vec Keep(Vec v, std::uint32_t bits) { return Select(bits, v, Vec{}); }

// Cuts a and b into spans of D lanes, and interleaves their even spans, or else their odd ones.
template <int D, bool kOdd, int... I>
inline Vec Interleave(Vec a, Vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (((I & D) ? kLanes + I - D : I) + (kOdd ? D : 0))...);
#else
  return __builtin_shuffle(a, b, Bits{(((I & D) ? kLanes + I - D : I) + (kOdd ? D : 0))...});
#endif
}

template <int D, bool kOdd>
inline Vec Interleave(Vec a, Vec b) {
  return Interleave<D, kOdd>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int D = kLanes / 2>
[[gnu::always_inline]] inline void Transpose(Vec (&v)[kLanes]) {
  Unroll<kLanes>([&](auto i) {
    if constexpr ((i & D) == 0) {
      const Vec a = v[i], b = v[i + D];
      v[i] = Interleave<D, false>(a, b);
      v[i + D] = Interleave<D, true>(a, b);
    }
  });
  if constexpr (D > 1) Transpose<D / 2>(v);
}

// Lane i of the result is the sum of the lanes of v[i], for i < N, a power of two. Overwrites v.
template <int N, int D = 1>
[[gnu::always_inline]] inline Vec SumEach(Vec* v) {
  if constexpr (D == kLanes) {
    return v[0];
  } else {
    Unroll<(N + 1) / 2>([&](auto i) {
      const Vec a = v[2 * i], b = v[N > 1 ? 2 * i + 1 : 0];
      v[i] = Interleave<D, false>(a, b) + Interleave<D, true>(a, b);
    });
    return SumEach<(N + 1) / 2, 2 * D>(v);
  }
}

}  // namespace compressproj::COMPRESSPROJ_ISA
