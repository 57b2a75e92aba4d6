// A *selection* makes a row from features of another, in any order and with any repeats.
#pragma once

#include <algorithm>
#include <vector>

#include "model/loader.h"

namespace compressproj {

class Selection {
 public:
  Selection() = default;

  // Reads the numbers of the features, for rows of `inputs`.
  Selection(Loader& loader, Size inputs) : inputs_(inputs) {
    const StoredNumbers features = loader.reader.Numbers();
    CheckFile(features.count >= 1 && features.count <= kMostWidth, "a selection has a bad length");
    outputs_ = features.count;
    loader.memory.Charge(2.0 * outputs_ * sizeof(Stretch));
    for (Size i = 0; i < outputs_; ++i) {
      const std::int32_t feature = features[i];
      CheckFile(feature < inputs, "a selection names a feature outside its input");
      if (i > 0 && stretches_.back().first + stretches_.back().count == feature) {
        ++stretches_.back().count;
      } else {
        stretches_.push_back({feature, 1});
      }
    }
  }

  Size outputs() const { return outputs_; }

  void Run(Size rows, const float* x, float* y) const {
    for (Size row = 0; row < rows; ++row, x += inputs_) {
      for (const auto [first, count] : stretches_) {
        if (count == 1) {
          *y++ = x[first];
        } else {
          y = std::copy_n(x + first, count, y);
        }
      }
    }
  }

 private:
  struct Stretch {
    std::int32_t first, count;
  };

  Size inputs_ = 0, outputs_ = 0;
  std::vector<Stretch> stretches_;
};

}  // namespace compressproj
