// The forward loop as its equations say it, one row and one step at a time, in double precision.
#pragma once

#include <algorithm>

#include "testing.h"

namespace compressproj::testing {

class LoopTwin {
 public:
  // The tensors that have a gradient are members here, so that a test can move them. The sizes and
  // all the rest are read from the loop.
  explicit LoopTwin(const Loop& loop)
      : loop_(loop), size_(loop.recurrent.inputs), units_(loop.units()) {}

  Doubles inputs, bias, h0, c0, recurrent, projection, gain;

  struct Result {
    Doubles outputs, h, c;
  };

  Result Run() const {
    Result result{Doubles(loop_.steps * loop_.batch * size_), {}, {}};
    for (Size row = 0; row < loop_.batch; ++row) {
      Doubles h = RowOf(h0, row, size_), c = RowOf(c0, row, loop_.lstm() ? units_ : 0);
      for (Size step = 0; step < loop_.steps; ++step) {
        const Size t = loop_.reverse ? loop_.steps - 1 - step : step;
        const Size at = loop_.time_major ? t * loop_.batch + row : row * loop_.steps + t;
        if (!loop_.padding || !loop_.padding[at]) {
          if (loop_.reset && loop_.reset[at]) h.assign(h.size(), 0), c.assign(c.size(), 0);
          const Doubles old_h = h, old_c = c;
          Step(t, row, RowOf(inputs, at, loop_.recurrent.outputs), h, c);
          ZoneOut(loop_.held_h, t * loop_.batch + row, old_h, h);
          ZoneOut(loop_.held_c, t * loop_.batch + row, old_c, c);
        }
        std::copy(h.begin(), h.end(), result.outputs.begin() + at * size_);
      }
      result.h.insert(result.h.end(), h.begin(), h.end());
      result.c.insert(result.c.end(), c.begin(), c.end());
    }
    return result;
  }

 private:
  static Doubles RowOf(const Doubles& all, Size row, Size size) {
    return {all.begin() + row * size, all.begin() + (row + 1) * size};
  }

  static double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

  double Activate(double x) const {
    if (loop_.activation == Activation::kTanh) return std::tanh(x);
    if (loop_.activation == Activation::kSigmoid) return Sigmoid(x);
    return loop_.activation == Activation::kRelu ? std::max(x, 0.0) : x;
  }

  // One unit of one gate of (h · scale) U.
  double Recurrent(const Doubles& h, Size row, Size gate, Size u) const {
    const float* scale =
        loop_.gate_scales ? loop_.gate_scales + gate * loop_.batch * size_ : loop_.scale;
    double sum = 0;
    for (Size i = 0; i < size_; ++i) {
      sum += h[i] * (scale ? scale[row * size_ + i] : 1) *
             recurrent[i * loop_.recurrent.outputs + gate * units_ + u];
    }
    return sum;
  }

  void ZoneOut(const float* held, Size row, const Doubles& old, Doubles& state) const {
    for (std::size_t i = 0; i < state.size(); ++i) {
      const double share = held ? held[row * state.size() + i] : loop_.zoneout;
      state[i] = share * old[i] + (1 - share) * state[i];
    }
  }

  // The whole recurrent product, normalised if the loop has a gain.
  Doubles Product(const Doubles& h, Size row) const {
    Doubles product;
    for (Size gate = 0; gate < loop_.gates(); ++gate) {
      Doubles own(units_);
      double mean = 0, variance = 0;
      for (Size u = 0; u < units_; ++u) mean += (own[u] = Recurrent(h, row, gate, u)) / units_;
      for (const double value : own) variance += (value - mean) * (value - mean) / units_;
      for (Size u = 0; loop_.gain && u < units_; ++u) {
        own[u] = (own[u] - mean) / std::sqrt(variance + 1e-5) * gain[gate * units_ + u];
      }
      product.insert(product.end(), own.begin(), own.end());
    }
    return product;
  }

  void Step(Size t, Size row, const Doubles& x, Doubles& h, Doubles& c) const {
    const auto given = [&](Size gate, Size u) {
      return x[gate * units_ + u] + bias[gate * units_ + u];
    };
    const Doubles product = Product(h, row);
    const auto z = [&](Size gate, Size u) { return given(gate, u) + product[gate * units_ + u]; };
    Doubles m(units_), reset_h(units_);
    for (Size u = 0; loop_.cell == CellKind::kResetFirstGru && u < units_; ++u)
      reset_h[u] = Sigmoid(z(1, u)) * h[u];
    for (Size u = 0; u < units_; ++u) {
      if (loop_.lstm()) {
        const Size first = loop_.gates() - 3;  // The place of the gate f.
        const double f = Sigmoid(z(first, u)), i = first ? Sigmoid(z(0, u)) : 1 - f;
        const double noise = loop_.noise ? loop_.noise[(t * loop_.batch + row) * units_ + u] : 1;
        c[u] = f * c[u] + i * std::tanh(z(first + 1, u)) * noise;
        if (loop_.cap > 0) c[u] = std::clamp<double>(c[u], -loop_.cap, loop_.cap);
        m[u] = Sigmoid(z(first + 2, u)) * Activate(c[u]);
      } else if (loop_.gru()) {
        const double term =
            loop_.cell == CellKind::kGru
                ? Sigmoid(z(1, u)) * (Recurrent(h, row, 2, u) + bias[3 * units_ + u])
                : Recurrent(reset_h, row, 2, u);
        const double keep = Sigmoid(z(0, u));
        m[u] = keep * h[u] + (1 - keep) * Activate(given(2, u) + term);
      } else {
        m[u] = Activate(z(0, u));
      }
    }
    h = loop_.projection ? Project(m) : m;
  }

  Doubles Project(const Doubles& m) const {
    Doubles h(size_);
    for (Size u = 0; u < units_; ++u) {
      for (Size j = 0; j < size_; ++j) h[j] += m[u] * projection[u * size_ + j];
    }
    return h;
  }

  const Loop& loop_;
  const Size size_, units_;
};

}  // namespace compressproj::testing
