// Every kernel of a product and of a weight gradient agrees with a plain sum in double precision.
#include <set>
#include <typeindex>

#include "base/plans.h"
#include "matrices.h"

using namespace compressproj;
using namespace compressproj::testing;

namespace {

struct Case {
  Layout layout;
  double density;
  std::vector<Size> rows;
};

// The sizes divide by no vector, tile or block. Between them, the cases reach each kernel, each
// width of strip, and more than one chunk, piece, window and span.
const std::vector<Size> kRows = {1, 2, 3, 4, 13, 37};
const Case kCases[] = {
    {{Kind::kDiagonal, 1, 1, 1, 1, 1, 1}, 1, {1, 5}},
    {{Kind::kDiagonal, 45, 70, 1, 1, 1, 1}, 1, kRows},
    {{Kind::kDiagonal, 57, 126, 2, 3, 1, 1}, 1, kRows},
    {{Kind::kDiagonal, 1030, 5, 1, 1, 1, 1}, 1, {3, 460}},
    {{Kind::kDiagonal, 5, 1030, 1, 1, 1, 1}, 1, {3, 20}},
    {{Kind::kMasked, 45, 70, 2, 1, 1, 1}, 0.9, kRows},
    {{Kind::kMasked, 45, 70, 2, 1, 2, 3}, 0.9, kRows},
    {{Kind::kMasked, 71, 111, 3, 1, 1, 1}, 0.03, kRows},
    {{Kind::kMasked, 71, 111, 3, 1, 3, 16}, 0.1, kRows},
    {{Kind::kMasked, 101, 267, 3, 1, 1, 1}, 0.05, {261}},
    {{Kind::kSparse, 71, 111, 3, 1, 1, 1}, 0.3, kRows},
    {{Kind::kSparse, 71, 111, 3, 1, 2, 6}, 0.3, kRows},
    {{Kind::kSparse, 71, 111, 3, 1, 1, 4}, 0.3, kRows},
    {{Kind::kSparse, 71, 111, 3, 1, 5, 32}, 0.3, kRows},
    {{Kind::kSparse, 9, 20, 1, 1, 1, 16}, 0, {1, 37}},
    {{Kind::kSparse, 29, 40, 2, 1, 1, 16}, 0.5, {261}},
    {{Kind::kSparse, 101, 267, 3, 1, 1, 1}, 0.2, {261}},
    {{Kind::kSparse, 300, 267, 3, 1, 1, 1}, 0.1, {20}},
    {{Kind::kMasked, 600, 70, 1, 1, 1, 1}, 0.04, {20}},
    {{Kind::kSparse, 71, 111, 3, 1, 1, 1}, 0.95, {70}},
    {{Kind::kSparse, 71, 111, 3, 1, 5, 32}, 1, {170}},
    {{Kind::kSparse, 2050, 37, 1, 1, 4, 16}, 0.1, {65}},
    {{Kind::kMasked, 2050, 37, 1, 1, 4, 16}, 0.1, {65}},
};

// Returns the class of the product. `usage` may name other rows than those that are run.
std::type_index ProductIsRight(const Engine& engine, int seats, const RandomMatrix& w,
                               const Usage& usage, Size rows) {
  const Matrix matrix = w.matrix();
  const Size taken = usage.transposed ? matrix.outputs : matrix.inputs;
  const Size given = usage.transposed ? matrix.inputs : matrix.outputs;
  Resources resources(seats);
  const auto product = engine.prepare(resources.workspace, matrix, usage);
  Scratch scratch = resources.ScratchFor(*product, rows);
  const Floats x = Random(rows * taken);
  Floats y = Unwritten(rows * given), again = y;
  product->Run(resources.team, rows, {x.data(), taken}, {y.data(), given}, scratch);
  product->Run(resources.team, rows, {x.data(), taken}, {again.data(), given}, scratch);
  for (Size r = 0; r < rows; ++r) {
    for (Size j = 0; j < given; ++j) {
      CheckDot(y[r * given + j], taken, &x[r * taken], 1, &w.full[usage.transposed ? j * taken : j],
               usage.transposed ? 1 : given, usage.transposed ? "x Wᵀ is right" : "x W is right");
    }
  }
  Check(y == again, "a second run gives the same bits");
  const Product& prepared = *product;
  return typeid(prepared);
}

void WeightGradientIsRight(const Engine& engine, int seats, const RandomMatrix& w, Size rows,
                           bool kept_only = false) {
  const Matrix matrix = w.matrix();
  const Floats x = Random(rows * matrix.inputs), dy = Random(rows * matrix.outputs);
  const Doubles exact(dy.begin(), dy.end());
  Floats dvalues = Unwritten(matrix.value_count);
  Resources resources(seats);
  engine.weight_gradient(resources.workspace, matrix, rows, {x.data(), matrix.inputs},
                         {dy.data(), matrix.outputs}, dvalues.data(), kept_only);
  for (Size i = 0; i < matrix.value_count; ++i) {
    const Size place = w.places[i];
    if (place < 0 && kept_only && matrix.kind == Kind::kMasked) continue;
    if (place < 0 || rows == 0) {
      Check(dvalues[i] == 0, "a value that multiplies nothing has no gradient");
    } else {
      CheckDot(dvalues[i], rows, &x[place / matrix.outputs], matrix.inputs,
               &exact[place % matrix.outputs], matrix.outputs, "xᵀ dy is right");
    }
  }
}

void AllCasesAreRight(const Engine& engine) {
  std::set<std::type_index> kernels;
  for (const auto& [layout, density, all_rows] : kCases) {
    const RandomMatrix w(layout, density);
    for (const Size rows : all_rows) {
      for (const int seats : {1, 3}) {
        case_in_use =
            w.name() + ", rows " + std::to_string(rows) + ", seats " + std::to_string(seats);
        for (const bool transposed : {false, true}) {
          const Size calls = seats == 1 ? 1 : 20;
          kernels.insert(ProductIsRight(engine, seats, w, {transposed, rows, calls}, rows));
          // A product takes any number of rows, whatever it was prepared for.
          ProductIsRight(engine, seats, w, {transposed, rows, 21 - calls}, rows == 1 ? 11 : 1);
        }
        WeightGradientIsRight(engine, seats, w, rows, /*kept_only=*/seats == 1);
      }
    }
    WeightGradientIsRight(engine, 1, w, 0);
  }
  Check(kernels.size() == 6, "the cases reach every class of product");
}

// The held product keeps its plan alive, while other matrices of the same sizes come and go.
void APlanServesOnlyItsOwnPattern(const Engine& engine) {
  for (const Kind kind : {Kind::kMasked, Kind::kSparse}) {
    const Layout layout{kind, 90, 140, 2, 1, 1, 1};
    const RandomMatrix first(layout, 0.05);
    const Usage usage{false, 64, 20};
    Resources resources(1);
    const auto held = engine.prepare(resources.workspace, first.matrix(), usage);
    ProductIsRight(engine, 1, RandomMatrix(layout, 0.05), usage, 64);
    ProductIsRight(engine, 1, first, usage, 64);
  }
}

void APlanLivesWhileItIsHeld() {
  std::int32_t mask[] = {0b01, 0b10};
  const Matrix matrix{{Kind::kMasked, 2, 2, 1, 1, 1, 1}, nullptr, mask, nullptr, 4};
  Resources resources(1);
  int made = 0;
  const auto find = [&](Size purpose) {
    const auto make = [&](Workspace&, Workspace&) { return std::make_shared<int>(++made); };
    return FindPlan(resources.workspace, matrix, {purpose}, make);
  };
  auto held = find(0);
  Check(find(0) == held && made == 1, "the same pattern finds the same plan");
  Check(find(1) != held, "another purpose has another plan");
  mask[1] = 0b01;
  Check(find(0) != held, "a mask that changes in place has another plan");
  mask[1] = 0b10, held = nullptr;
  Check(find(0) && made == 4, "a plan that nobody holds is gone");
}

void ARowOutsideTheMatrixIsRefused(const Engine& engine) {
  const float values[] = {1, 1}, x[3 * 4] = {};
  const std::int32_t index[] = {0, 4}, starts[] = {0, 1, 2};
  const Matrix matrix{{Kind::kSparse, 4, 2, 1, 1, 1, 1}, values, index, starts, 2};
  for (const Usage usage : {Usage{false, 1, 1}, {false, 1, 9}, {false, 3, 1}, {true, 3, 1}}) {
    const auto multiply = [&] {
      Resources resources(2);
      const auto product = engine.prepare(resources.workspace, matrix, usage);
      Scratch scratch = resources.ScratchFor(*product, usage.rows);
      float y[3 * 4];
      product->Run(resources.team, usage.rows, {x, 4}, {y, 4}, scratch);
    };
    CheckRefused(multiply, "a row outside the matrix is refused");
  }
}

}  // namespace

int main() {
  APlanLivesWhileItIsHeld();
  ForEachEngine([](const Engine& engine) {
    AllCasesAreRight(engine);
    APlanServesOnlyItsOwnPattern(engine);
    ARowOutsideTheMatrixIsRefused(engine);
  });
}
