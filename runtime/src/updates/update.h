// An *update* is one step of an optimizer on one array of weights. A *slot* here is an array of the
// optimizer's state, with one number for each weight. The equations are those of Keras.
#pragma once

#include "base/matrix.h"

namespace compressproj {

// The slots of each rule, in their order. One in brackets may be null.
enum class Rule {
  kSgd,              // (momentum)
  kNesterov,         // momentum
  kAdam,             // momentum, velocity, (the largest velocity so far)
  kRmsprop,          // velocity, (momentum)
  kCenteredRmsprop,  // velocity, the mean gradient, (momentum)
};

constexpr int kMostSlots = 3;

struct UpdateNumbers {
  float scale;       // It multiplies the gradient.
  float clip;        // The gradient is then clipped to ±clip, unless that is 0.
  float decay;       // The share of itself that each weight loses, before the step.
  float rate;        // The learning rate. Adam's includes its correction for the first steps.
  float momentum;    // For Adam this is 1 - beta_1.
  float forgetting;  // 1 - beta_2, or 1 - rho.
  float epsilon;
};

// All arrays have the size of a dense or a masked matrix, whose mask says which numbers take part.
struct Update {
  Rule rule;
  UpdateNumbers numbers;
  float* weights;
  float* slots[kMostSlots];
  const float* squares;  // Unless it is null, it stands for the squares of the final gradient.
};

}  // namespace compressproj
