// Every int8 kernel gives the very bits of a plain twin, for every layout and number of rows.
#include "int8/product.h"
#include "matrices.h"

#if defined(COMPRESSPROJ_EMULATED_AVX_VNNI)
namespace compressproj::int8_emulated {
extern const Int8Kernels kKernels;
}
#endif

namespace compressproj::testing {
namespace {

// A matrix of whole numbers, in both its forms.
struct WholeMatrix {
  WholeMatrix(const Layout& layout, double density)
      : WholeMatrix(RandomMatrix(layout, density, 127.49)) {}

  explicit WholeMatrix(const RandomMatrix& random)
      : columns(random.matrix()), full(random.full), scales(Random(columns.outputs)) {
    for (float& weight : columns.weights) weight = std::round(weight);
    for (double& weight : full) weight = std::round(weight);
    case_in_use = random.name();
  }

  Columns columns;
  Doubles full;
  Floats scales;
  bool is_coded = false;
};

void TwinRow(const WholeMatrix& matrix, const float* x, float* y) {
  const Size inputs = matrix.columns.inputs, outputs = matrix.columns.outputs;
  float largest = 0x1p-100f;
  for (Size i = 0; i < inputs; ++i) largest = std::max(largest, std::abs(x[i]));
  Doubles sums(outputs);
  for (Size i = 0; i < inputs; ++i) {
    const double whole = std::nearbyint(x[i] * (127 / largest));
    for (Size j = 0; j < outputs; ++j) sums[j] += whole * matrix.full[i * outputs + j];
  }
  for (Size j = 0; j < outputs; ++j) y[j] = float(sums[j]) * matrix.scales[j] * (largest / 127);
}

std::vector<const Int8Kernels*> AllKernels() {
  std::vector<const Int8Kernels*> all = UsableInt8Kernels();
#if defined(COMPRESSPROJ_EMULATED_AVX_VNNI)
  if (BestInstructionSet() >= InstructionSet::kAvx2) all.push_back(&int8_emulated::kKernels);
#endif
  return all;
}

// Calls check(y) with the result of each kernel of each instruction set.
template <typename F>
void ForEachResult(const WholeMatrix& matrix, const Floats& x, int seats, const F& check) {
  const Size inputs = matrix.columns.inputs, outputs = matrix.columns.outputs;
  const Size rows = x.size() / inputs;
  for (const Int8Kernels* kernels : AllKernels()) {
    instruction_set_in_use = kernels->name;
    std::vector<Int8Kernel> each(std::begin(kernels->kernels), std::end(kernels->kernels));
    if (matrix.is_coded) each.push_back(kernels->coded);
    for (const Int8Kernel& kernel : each) {
      Resources own(seats);
      const Int8Product product(own.workspace, *kernels, kernel, matrix.columns,
                                matrix.scales.data());
      Scratch scratch = own.ScratchFor(product, rows);
      Floats y = Unwritten(rows * outputs);
      product.Run(own.team, rows, {x.data(), inputs}, {y.data(), outputs}, scratch);
      check(y);
    }
  }
}

void CheckLikeTwin(const WholeMatrix& matrix, const Floats& x, int seats = 1) {
  const Size inputs = matrix.columns.inputs, outputs = matrix.columns.outputs;
  Floats expected(x.size() / inputs * outputs);
  for (Size row = 0; row * inputs < Size(x.size()); ++row) {
    TwinRow(matrix, &x[row * inputs], &expected[row * outputs]);
  }
  ForEachResult(matrix, x, seats,
                [&](const Floats& y) { Check(y == expected, "it equals the twin"); });
}

void TestLayouts() {
  const Layout layouts[] = {
      {Kind::kDiagonal, 1, 1, 1, 1, 1, 1},    {Kind::kDiagonal, 67, 131, 1, 1, 1, 1},
      {Kind::kDiagonal, 42, 120, 4, 3, 1, 1}, {Kind::kSparse, 300, 70, 2, 1, 1, 1},
      {Kind::kSparse, 130, 123, 3, 1, 4, 16}, {Kind::kSparse, 270, 64, 1, 1, 1, 16},
      {Kind::kSparse, 50, 36, 2, 1, 3, 5},
  };
  for (const Layout& layout : layouts) {
    for (const double density : {0.0, 0.1, 0.9}) {
      const WholeMatrix matrix(layout, density);
      for (const Size rows : {1, 2, 11}) CheckLikeTwin(matrix, Random(rows * layout.inputs, 3));
    }
    CheckLikeTwin(WholeMatrix(layout, 0.2), Random(101 * layout.inputs), 3);
  }
}

// The weights take `count` values, from `lowest` up in steps of 16.
WholeMatrix CodedMatrix(Size inputs, Size outputs, int lowest, int count) {
  const Layout layout{Kind::kDiagonal, inputs, outputs, 1, 1, 1, 1};
  WholeMatrix matrix(layout, 1);
  Floats weights(matrix.full.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    matrix.full[i] = weights[i] = std::min(lowest + 16 * int(count * Uniform()), 127);
  }
  matrix.columns = Columns({layout, weights.data(), {}, {}, 0});
  matrix.is_coded = count <= kCodes;
  return matrix;
}

void TestCodes() {
  for (const int lowest : {-127, -112, 0}) {  // Without a zero; with one; with many.
    for (const auto& [inputs, outputs] : {std::pair{1, 1}, {67, 131}, {128, 256}}) {
      const WholeMatrix matrix = CodedMatrix(inputs, outputs, lowest, lowest ? 16 : 2);
      for (const Size rows : {1, 2, 11}) CheckLikeTwin(matrix, Random(rows * inputs, 3));
      CheckLikeTwin(matrix, Random(101 * inputs), 3);
    }
  }
  const WholeMatrix sixteen = CodedMatrix(512, 1024, -127, 16),
                    more = CodedMatrix(512, 1024, -127, 17);
  for (const Int8Kernels* kernels : AllKernels()) {
    const bool gains = kernels->fewest_coded_weights != kNever;
    Check(CheapestKernel(*kernels, sixteen.columns).coded == gains,
          "codes are used where they gain");
    Check(!CheapestKernel(*kernels, more.columns).coded, "17 values have no codes");
  }
}

// Outputs with few weights alternate with outputs with many, so the plan gives them a new order.
void TestUnevenOutputs() {
  WholeMatrix matrix({Kind::kDiagonal, 400, 75, 1, 1, 1, 1}, 1);
  Floats thinned(matrix.full.size());
  for (std::size_t i = 0; i < thinned.size(); ++i) {
    thinned[i] = matrix.full[i] *= Uniform() < (i % 75 % 2 ? 0.02 : 0.5);
  }
  matrix.columns = Columns({{Kind::kDiagonal, 400, 75, 1, 1, 1, 1}, thinned.data(), {}, {}, 0});
  Check(!FetchPlan(matrix.columns, {Reach::kOwnPlaces, 16, 4, 128}).order.empty(), "it reorders");
  for (const Size rows : {1, 10}) CheckLikeTwin(matrix, Random(rows * 400));
}

void TestFourOfThirtyTwoFillsEveryLane() {
  const Layout layout{Kind::kDiagonal, 256, 32, 1, 1, 1, 1};
  Floats weights(256 * 32);
  for (Size j = 0; j < 32; ++j) {
    for (Size i = 0; i < 256; i += 8) weights[(i + Size(8 * Uniform())) * 32 + j] = 1;
  }
  const Columns columns({layout, weights.data(), {}, {}, 0});
  for (const Int8Kernels* kernels : AllKernels()) {
    const FetchShape shape = CheapestKernel(*kernels, columns).shape;
    const Size slots = FetchPlan(columns, shape).fetches * shape.lanes * shape.depth;
    Check(slots == Size(columns.weights.size()), "4 of 32 needs no padding");
  }
}

// The largest sums of the longest rows, of either sign, neither saturate nor overflow.
void TestExtremes() {
  WholeMatrix matrix({Kind::kDiagonal, kMostInt8Inputs, 2, 1, 1, 1, 1}, 1);
  Floats weights(matrix.full.size()), x(2 * kMostInt8Inputs, 1);
  for (std::size_t i = 0; i < weights.size(); ++i) matrix.full[i] = weights[i] = i % 2 ? 127 : -127;
  matrix.columns =
      Columns({{Kind::kDiagonal, kMostInt8Inputs, 2, 1, 1, 1, 1}, weights.data(), {}, {}, 0});
  std::fill_n(x.begin(), kMostInt8Inputs, -1);
  CheckLikeTwin(matrix, x);
}

void TestOddRows() {
  constexpr Size kInputs = 37, kOutputs = 20;
  const WholeMatrix matrix({Kind::kSparse, kInputs, kOutputs, 1, 1, 1, 1}, 0.3);
  for (const double size : {0.0, 1e-33, 1e-20, 1e30}) CheckLikeTwin(matrix, Random(kInputs, size));
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    Floats x = Random(3 * kInputs);
    x[2 * kInputs - 1] = bad;
    ForEachResult(matrix, x, 1, [](const Floats& y) {
      for (Size i = 0; i < 3 * kOutputs; ++i) {
        Check(std::isnan(y[i]) == (i / kOutputs == 1), "all of that row is NaN, and no other row");
      }
    });
  }
}

}  // namespace
}  // namespace compressproj::testing

int main() {
  using namespace compressproj::testing;
  TestLayouts();
  TestCodes();
  TestUnevenOutputs();
  TestFourOfThirtyTwoFillsEveryLane();
  TestExtremes();
  TestOddRows();
  for (const auto* kernels : AllKernels()) std::printf("%s passed.\n", kernels->name);
}
