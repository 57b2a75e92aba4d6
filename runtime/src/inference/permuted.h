// y = x W for one row at a time, where W keeps single float32 weights. Each fetch brings one input
// to each lane, by a permute. See fetches/fetch.h.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "base/product.h"
#include "base/vec.h"
#include "base/workspace.h"
#include "fetches/plan.h"

namespace compressproj::COMPRESSPROJ_ISA {

// PermuteFloats gives lane i the float window[places[i]].
#if defined(__AVX512F__)
constexpr int kFloatWindow = 32;

inline Vec PermuteFloats(const float* window, const std::uint8_t* places) {
  const __m512i wide = _mm512_maskz_cvtepu8_epi32(0xffff, Load<__m128i>(places));
  return _mm512_permutex2var_ps(Load(window), wide, Load(window + kLanes));
}
#elif defined(__AVX2__)
constexpr int kFloatWindow = 16;

inline Vec PermuteFloats(const float* window, const std::uint8_t* places) {
  const __m256i wide = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(Load<std::int64_t>(places)));
  const Vec low = _mm256_permutevar8x32_ps(Load(window), wide);
  const Vec high = _mm256_permutevar8x32_ps(Load(window + kLanes), wide);
  return _mm256_blendv_ps(low, high, (Vec)_mm256_slli_epi32(wide, 28));
}
#elif defined(__aarch64__)
constexpr int kFloatWindow = 16;

inline Vec PermuteFloats(const float* window, const std::uint8_t* places) {
  const Bits wide =
      (Bits)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(Load<std::uint32_t>(places)))));
  const uint8x16x4_t bytes = vld1q_u8_x4(reinterpret_cast<const std::uint8_t*>(window));
  return (Vec)vqtbl4q_u8(bytes, (uint8x16_t)(wide * 0x04040404 + 0x03020100));
}
#else
constexpr int kFloatWindow = kWidestWindow;

inline Vec PermuteFloats(const float* window, const std::uint8_t* places) {
  return Vec{window[places[0]], window[places[1]], window[places[2]], window[places[3]]};
}
#endif

class PermutedFloats final : public Product {
 public:
  static constexpr FetchShape kShape{Reach::kOwnPlaces, kLanes, 1, kFloatWindow};

  PermutedFloats(Workspace& workspace, const FetchPlan& plan, Size inputs)
      : inputs_(inputs),
        count_(plan.panels.size()),
        panels_(workspace.Keep(plan.panels)),
        order_(plan.order.empty() ? nullptr : workspace.Keep(plan.order)),
        starts_(workspace.Allocate<std::int32_t>(plan.fetches)),
        places_(workspace.Allocate<std::uint8_t>(plan.fetches * kLanes)),
        weights_(workspace.Allocate<float>(plan.fetches * kLanes)) {
    std::fill_n(places_, plan.fetches * kLanes, 0);
    Zero(weights_, plan.fetches * kLanes);
    const auto put = [&](Size fetch, int lane, int, Size place, float weight) {
      places_[fetch * kLanes + lane] = place;
      weights_[fetch * kLanes + lane] = weight;
    };
    for (const FetchedPanel& panel : plan.panels) {
      plan.Walk(panel, [&](Size fetch, Size input) { starts_[fetch] = input; }, put);
    }
  }

  // The last windows reach past the end of x, so they read a copy.
  Size ScratchFloats(Size, int) const override { return inputs_ + kFloatWindow; }

  void Run(Team& team, Size rows, In x, Out y, Scratch& scratch) const override {
    const Spans spans{count_, std::min<Size>(count_, 4 * team.size())};
    for (Size row = 0; row < rows; ++row) {
      Copy(x[row], inputs_, scratch.floats);
      const auto task = [&](Size span, int) {
        Multiply(panels_ + spans.begin(span), panels_ + spans.begin(span + 1), scratch.floats,
                 y[row]);
      };
      team.For(spans.count, task, scratch.Turn());
    }
  }

 private:
  [[gnu::flatten, gnu::noinline]] void Multiply(const FetchedPanel* panel, const FetchedPanel* end,
                                                const float* x, float* y) const {
    for (; panel != end; ++panel) {
      Vec sums[2] = {};
      Size fetch = panel->first_fetch;
      const auto add = [&](auto turn) {
        const Vec inputs = PermuteFloats(x + starts_[fetch], places_ + fetch * kLanes);
        sums[turn] += inputs * Load(weights_ + fetch++ * kLanes);
      };
      if (panel->fetches % 2) add(std::integral_constant<int, 0>{});
      while (fetch != panel->first_fetch + panel->fetches) Unroll<2>(add);
      float results[kLanes];
      Store(order_ ? results : y + panel->first_output, sums[0] + sums[1], panel->outputs);
      for (int i = 0; order_ && i < panel->outputs; ++i)
        y[order_[panel->first_output + i]] = results[i];
    }
  }

  const Size inputs_, count_;
  const FetchedPanel* const panels_;
  const std::int32_t* const order_;
  std::int32_t* const starts_;
  std::uint8_t* const places_;
  float* const weights_;
};

}  // namespace compressproj::COMPRESSPROJ_ISA
