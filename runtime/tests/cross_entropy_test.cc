// The softmax cross-entropy and its gradient agree with their formulas in double precision.
#include "testing.h"

using namespace compressproj;
using namespace compressproj::testing;

namespace {

void CrossEntropyIsRight(const Engine& engine, int seats, Size rows, Size classes) {
  const Floats logits = Random(rows * classes, 10), dlosses = Random(rows);
  std::vector<std::int32_t> labels(rows);
  for (std::int32_t& label : labels) label = Uniform() * classes;
  const Labelled given{rows, classes, logits.data(), labels.data()};
  Floats losses = Unwritten(rows), scales = Unwritten(2 * rows),
         dlogits = Unwritten(rows * classes);
  Resources resources(seats);
  engine.cross_entropy(resources.workspace, given, losses.data(), scales.data());
  engine.cross_entropy_gradient(resources.workspace, given, scales.data(), dlosses.data(),
                                dlogits.data());

  // A difference of logits is at most 20, and its rounding dominates that of the rest.
  const double tolerance = 40 * kEpsilon;
  for (Size r = 0; r < rows; ++r) {
    const float* x = &logits[r * classes];
    double total = 0;
    for (Size j = 0; j < classes; ++j) total += std::exp(double{x[j]});
    CheckNear(losses[r], std::log(total) - x[labels[r]], tolerance, "the loss is right");
    for (Size j = 0; j < classes; ++j) {
      const double share = std::exp(double{x[j]}) / total, hit = j == labels[r];
      CheckNear(dlogits[r * classes + j], dlosses[r] * (share - hit), tolerance * (share + hit),
                "the gradient is right");
    }
  }
}

}  // namespace

int main() {
  ForEachEngine([](const Engine& engine) {
    for (const Size classes : {1, 3, 16, 37, 5003}) {
      case_in_use = "classes " + std::to_string(classes);
      for (const int seats : {1, 3}) CrossEntropyIsRight(engine, seats, 29, classes);
    }
  });
}
