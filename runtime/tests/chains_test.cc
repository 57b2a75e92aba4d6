// Shared matrices, permutations and chains of stages agree with their full matrices.
#include <array>

#include "matrices.h"

using namespace compressproj;
using namespace compressproj::testing;

namespace {

// Where each value of a shared matrix lies in the full one.
std::vector<std::vector<Size>> PlacesOfShared(const Layout& layout) {
  const Size stride = layout.width, taken = layout.inputs / layout.copies();
  const Size given = layout.outputs / layout.copies();
  std::vector<std::vector<Size>> places(taken * given);
  for (Size k = 0; k < taken * given; ++k) {
    for (Size copy = 0; copy < layout.copies(); ++copy) {
      const Size run = copy / stride, s = copy % stride;
      const Size input = (run * taken + k / given) * stride + s;
      places[k].push_back(input * layout.outputs + (run * given + k % given) * stride + s);
    }
  }
  return places;
}

Doubles FullShared(const Layout& layout, const Floats& values) {
  Doubles full(layout.inputs * layout.outputs);
  const auto places = PlacesOfShared(layout);
  for (std::size_t k = 0; k < places.size(); ++k) {
    for (const Size place : places[k]) full[place] = values[k];
  }
  return full;
}

Doubles Times(const Doubles& a, const Doubles& b, Size depth) {
  const Size rows = a.size() / depth, columns = b.size() / depth;
  Doubles c(rows * columns);
  for (Size i = 0; i < rows * columns; ++i) {
    for (Size k = 0; k < depth; ++k)
      c[i] += a[i / columns * depth + k] * b[k * columns + i % columns];
  }
  return c;
}

void ProductsAreRight(const Engine& engine, const Matrix& matrix, const Doubles& full, Size rows,
                      int seats) {
  for (const bool transposed : {false, true}) {
    const Size taken = transposed ? matrix.outputs : matrix.inputs;
    const Size given = transposed ? matrix.inputs : matrix.outputs;
    Resources resources(seats);
    const auto product = engine.prepare(resources.workspace, matrix, {transposed, rows, 20});
    Scratch scratch = resources.ScratchFor(*product, rows);
    const Floats x = Random(rows * taken);
    Floats y = Unwritten(rows * given);
    product->Run(resources.team, rows, {x.data(), taken}, {y.data(), given}, scratch);
    for (Size i = 0; i < rows * given; ++i) {
      double sum = 0;
      for (Size k = 0, j = i % given; k < taken; ++k) {
        sum += x[i / given * taken + k] * full[transposed ? j * taken + k : k * given + j];
      }
      CheckNear(y[i], sum, 300 * kEpsilon, "the product is right");
    }
  }
}

void SharedMatricesAreRight(const Engine& engine, Size rows, int seats) {
  // runs, inputs, outputs and stride of the small matrix
  for (const auto& [runs, taken, given, stride] : std::vector<std::array<Size, 4>>{{1, 1, 1, 1},
                                                                                   {12, 8, 4, 1},
                                                                                   {7, 2, 9, 1},
                                                                                   {5, 33, 37, 1},
                                                                                   {3, 5, 6, 2},
                                                                                   {2, 9, 5, 41}}) {
    const Layout layout{Kind::kShared, runs * taken * stride, runs * given * stride, 1, runs, 1,
                        stride};
    const Floats values = Random(taken * given);
    const Matrix matrix{layout, values.data(), nullptr, nullptr, taken * given};
    case_in_use = "shared " + std::to_string(layout.inputs) + ", rows " + std::to_string(rows);
    matrix.Check(0, 0);
    ProductsAreRight(engine, matrix, FullShared(layout, values), rows, seats);

    const Floats x = Random(rows * layout.inputs), dy = Random(rows * layout.outputs);
    Floats dvalues = Unwritten(values.size());
    Resources resources(seats);
    engine.weight_gradient(resources.workspace, matrix, rows, {x.data(), layout.inputs},
                           {dy.data(), layout.outputs}, dvalues.data(), false);
    const auto places = PlacesOfShared(layout);
    for (std::size_t k = 0; k < places.size(); ++k) {
      double sum = 0;
      for (Size r = 0; r < rows; ++r) {
        for (const Size place : places[k]) {
          sum += 1.0 * x[r * layout.inputs + place / layout.outputs] *
                 dy[r * layout.outputs + place % layout.outputs];
        }
      }
      CheckNear(dvalues[k], sum, rows * layout.copies() * kEpsilon, "the gradient is right");
    }
  }
}

// Three diagonal blocks, a permutation of spans of 9, and a shared matrix.
struct ThreeStages {
  const RandomMatrix diagonal{{Kind::kDiagonal, 15, 36, 1, 3, 1, 1}, 1, 0.4};
  const Floats shared = Random(6 * 5);
  std::vector<std::int32_t> index = {2, 0, 3, 1};
  std::vector<Size> fields = {5, 15, 30, 1, 3, 1, 1,  //
                              0, 15, 36, 1, 3, 1, 1,  //
                              4, 36, 36, 1, 1, 1, 9,  //
                              3, 36, 30, 1, 3, 1, 2};
  Floats values{diagonal.matrix().values, diagonal.matrix().values + 180};

  ThreeStages() { values.insert(values.end(), shared.begin(), shared.end()); }

  ParsedMatrix Parsed() const {
    return {fields,
            {values.data(), index.data(), nullptr, Size(values.size()), Size(index.size()), 0}};
  }

  Doubles Full() const {
    Doubles permutation(36 * 36);
    for (Size j = 0; j < 36; ++j) permutation[(index[j / 9] * 9 + j % 9) * 36 + j] = 1;
    const Doubles last = FullShared({Kind::kShared, 36, 30, 1, 3, 1, 2}, shared);
    return Times(Times(diagonal.full, permutation, 36), last, 36);
  }
};

void AChainThatDoesNotFitIsRefused() {
  using Spoil = void (*)(ThreeStages&);
  for (const Spoil spoil : std::vector<Spoil>{
           [](ThreeStages& c) { c.index[1] = 2; }, [](ThreeStages& c) { c.index[1] = 4; },
           [](ThreeStages& c) { c.index.pop_back(); }, [](ThreeStages& c) { c.values.pop_back(); },
           [](ThreeStages& c) { c.values.push_back(0); }, [](ThreeStages& c) { c.fields[2] = 31; },
           [](ThreeStages& c) { c.fields[4] = 4; }, [](ThreeStages& c) { c.fields[7] = 5; }}) {
    ThreeStages chain;
    spoil(chain);
    CheckRefused([&] { chain.Parsed(); }, "a chain that does not fit is refused");
  }
}

}  // namespace

int main() {
  ForEachEngine([](const Engine& engine) {
    for (const Size rows : {1, 3, 19}) {
      for (const int seats : {1, 3}) {
        SharedMatricesAreRight(engine, rows, seats);
        const ThreeStages chain;
        case_in_use = "a chain, rows " + std::to_string(rows);
        ProductsAreRight(engine, chain.Parsed(), chain.Full(), rows, seats);
      }
    }
    AChainThatDoesNotFitIsRefused();
  });
}
