// The Fourier transform of real numbers, and its inverse.
//
// A transform of the length N = A B is two small matrix products, with one rotation between them.
// Write the input's index as n = B n1 + n2, the output's as k = k1 + A k2, and w for exp(∓2πi / N):
//
//     Y[n2][k1] = w^(n2 k1) Σ over n1 of x[n] w^(B n1 k1)
//     X[k2][k1] =           Σ over n2 of w^(A n2 k2) Y[n2][k1]
//
// That is about 2 N (A + B) multiply-adds, more than a fast transform's. But they all fill whole
// vectors, any length works, and a run allocates nothing.
#include <algorithm>
#include <cmath>
#include <complex>

#include "model/loader.h"

namespace compressproj {
namespace {

constexpr Size kLongest = 1 << 16;

// The forward transform leaves out the upper half of the outputs, and the inverse that of the
// inputs.
class Transform {
 public:
  Transform(Loader& loader, bool inverse)
      : length(loader.reader.Number("the length of a Fourier transform", 1, kLongest)),
        bins(length / 2 + 1),
        a(BestFactor(length)),
        b(length / a),
        columns(RoundUp(a, kLine)),
        input_rows(inverse ? CeilDiv(bins, b) : a),
        output_rows(inverse ? b : CeilDiv(bins, a)),
        first_{b, (1 + inverse) * input_rows, 2 * columns, 1, b},
        second_{(2 - inverse) * output_rows, 2 * b, columns, 2 * b, 1},
        first_matrix_(Zeros(loader, first_.depth * first_.columns)),
        rotations_(Zeros(loader, b * 2 * columns)),
        second_matrix_(Zeros(loader, second_.rows * second_.depth)) {
    auto roots = loader.memory.Zeros<std::complex<float>>(length);
    const double turn = (inverse ? 2 : -2) * std::acos(-1.0) / length;
    for (Size k = 0; k < length; ++k) roots[k] = std::polar(1.0, turn * k);
    // Where the input has imaginary parts, they meet i w. Where the output has, they come of -i w.
    const std::complex<float> i(0, 1);
    for (Size k1 = 0; k1 < a; ++k1) {
      for (Size row = 0; row < first_.depth; ++row) {
        const auto w = roots[b * (row % input_rows) * k1 % length];
        Put(row < input_rows ? w : i * w, first_matrix_ + row * 2 * columns + k1, columns);
      }
      for (Size n2 = 0; n2 < b; ++n2) {
        Put(roots[n2 * k1], rotations_ + n2 * 2 * columns + k1, columns);
      }
    }
    for (Size row = 0; row < second_.rows; ++row) {
      for (Size n2 = 0; n2 < b; ++n2) {
        const auto w = roots[a * n2 * (row % output_rows) % length];
        Put(std::conj(row < output_rows ? w : -i * w), second_matrix_ + 2 * (row * b + n2), 1);
      }
    }
  }

  Size ScratchFloats() const { return (2 * b + second_.rows) * columns; }

  // x is [real, imaginary][input_rows][b], or its first half. The result lies in the scratch, as
  // [real, imaginary][output_rows][columns], or its first half.
  const float* Run(const Kernels& kernels, const float* x, float* scratch) const {
    float* const result = scratch + 2 * b * columns;
    kernels.small_product(first_, x, first_matrix_, scratch);
    kernels.rotate(scratch, rotations_, b, columns);
    kernels.small_product(second_, second_matrix_, scratch, result);
    return result;
  }

  // Copies `count` numbers of one half of a result, without the padding of its rows.
  void Unpad(const float* result, Size count, float* to) const {
    for (Size k = 0; k < count; k += a, result += columns) {
      std::copy_n(result, std::min(a, count - k), to + k);
    }
  }

  const Size length, bins, a, b, columns, input_rows, output_rows;

 private:
  static Size BestFactor(Size length) {
    const auto cost = [&](Size a) { return RoundUp(a, kLine) * (length / a) * (a + length / a); };
    Size best = length;
    for (Size a = 1; a < length; ++a) {
      if (length % a == 0 && cost(a) < cost(best)) best = a;
    }
    return best;
  }

  static float* Zeros(Loader& loader, Size count) {
    auto* floats = static_cast<float*>(loader.memory.AllocateBytes(count * sizeof(float)));
    std::fill_n(floats, count, 0.0f);
    return floats;
  }

  static void Put(std::complex<float> number, float* to, Size gap) {
    to[0] = number.real();
    to[gap] = number.imag();
  }

  const SmallProduct first_, second_;
  float *const first_matrix_, *const rotations_, *const second_matrix_;
};

// The results are the real and the imaginary parts.
class Rfft final : public Operation {
 public:
  explicit Rfft(Loader& loader) : transform_(loader, /*inverse=*/false) {
    const ValueType x = loader.OnlyInput();
    results.assign(2, {loader.Runs(transform_.length) * transform_.bins, x.sequence});
  }

  Size ScratchFloats(Size, const Value*, int) const override { return transform_.ScratchFloats(); }

  void Run(const Call& call) const override {
    const Transform& t = transform_;
    const Value& x = Input(call);
    for (Size run = 0; run * t.length < call.batch * x.steps * x.width; ++run) {
      const float* result = t.Run(call.kernels, x.data + run * t.length, call.scratch);
      for (Size part = 0; part < 2; ++part) {
        const float* half = result + part * t.output_rows * t.columns;
        t.Unpad(half, t.bins, Result(call, part).data + run * t.bins);
      }
      // These bins are real. Any rounding error in them would turn a phase of π into -π.
      float* const imaginary = Result(call, 1).data + run * t.bins;
      imaginary[0] = imaginary[t.length % 2 ? 0 : t.bins - 1] = 0;
    }
  }

 private:
  const Transform transform_;
};

class Irfft final : public Operation {
 public:
  explicit Irfft(Loader& loader) : transform_(loader, /*inverse=*/true) {
    loader.ExpectInputs(2);
    const ValueType real = loader.inputs[0], imaginary = loader.inputs[1];
    CheckFile(real.width == imaginary.width && real.sequence == imaginary.sequence,
              "the two parts of a spectrum differ in shape");
    results = {{loader.Runs(transform_.bins) * transform_.length, real.sequence}};
  }

  // The spectrum follows the transform's own scratch.
  Size ScratchFloats(Size, const Value*, int) const override {
    return transform_.ScratchFloats() + 2 * transform_.input_rows * transform_.b;
  }

  void Run(const Call& call) const override {
    const Transform& t = transform_;
    const Value& y = Result(call);
    const Size half = t.input_rows * t.b;
    float* const spectrum = call.scratch + t.ScratchFloats();
    std::fill_n(spectrum, 2 * half, 0.0f);
    // Each bin stands for its mirror image too, except those that are their own, which are real.
    const Function scale{Unary::kAffine, 2.0f / t.length, 0};
    for (Size run = 0; run * t.length < call.batch * y.steps * y.width; ++run) {
      for (Size part = 0; part < 2; ++part) {
        float* const to = spectrum + part * half;
        call.kernels.unary(scale, Input(call, part).data + run * t.bins, nullptr, to, t.bins);
        to[0] = part ? 0 : to[0] / 2;
        if (t.length % 2 == 0) to[t.bins - 1] = part ? 0 : to[t.bins - 1] / 2;
      }
      t.Unpad(t.Run(call.kernels, spectrum, call.scratch), t.length, y.data + run * t.length);
    }
  }

 private:
  const Transform transform_;
};

}  // namespace

std::unique_ptr<Operation> LoadRfft(Loader& from) { return std::make_unique<Rfft>(from); }
std::unique_ptr<Operation> LoadIrfft(Loader& from) { return std::make_unique<Irfft>(from); }

}  // namespace compressproj
