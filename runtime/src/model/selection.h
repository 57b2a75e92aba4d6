// A *selection* makes a row from features of others, in any order and with any repeats.
#pragma once

#include <algorithm>
#include <vector>

#include "model/loader.h"

namespace compressproj {

class Selection {
 public:
  Selection() = default;

  // Reads the numbers of the features, which count through rows of those `widths`. With `zeros`
  // they count from 1, and a 0 gives a zero.
  Selection(Loader& loader, const std::vector<Size>& widths, bool zeros = false)
      : kernels_(&loader.kernels) {
    const StoredNumbers numbers = loader.reader.Numbers();
    CheckFile(numbers.count >= 1 && numbers.count <= kMostWidth, "a selection has a bad length");
    outputs_ = numbers.count;
    loader.memory.Charge(2.0 * outputs_ * sizeof(Move));
    std::vector<Size> firsts{zeros};
    for (const Size width : widths) firsts.push_back(firsts.back() + width);
    for (Size to = 0; to < outputs_; to += kernels_->lanes) {
      std::vector<Place> places;
      for (Size lane = 0; lane < std::min(kernels_->lanes, outputs_ - to); ++lane) {
        const Size number = numbers[to + lane];
        CheckFile(number < firsts.back(), "a selection names a feature outside its input");
        const Size source = std::upper_bound(firsts.begin(), firsts.end(), number) - firsts.begin();
        if (source > 0) places.push_back({source - 1, number - firsts[source - 1], lane});
      }
      AddVector(places, to);
    }
  }

  Size outputs() const { return outputs_; }

  // Makes one row. The memory of a plan has room for the windows that reach past the `rows`.
  void Run(const float* const* rows, float* y) const {
    kernels_->move(moves_.data(), moves_.size(), rows, y, outputs_);
  }

  // Makes several rows, from as many of one source.
  void Run(Size rows, In x, float* y) const {
    for (Size row = 0; row < rows; ++row, x.data += x.stride) Run(&x.data, y + row * outputs_);
  }

 private:
  struct Place {
    Size source, feature, lane;
  };

  // Adds the moves that fill one vector of the result.
  void AddVector(std::vector<Place>& places, Size to) {
    const auto follows = [&](const Place& place) {
      return place.source == places[0].source && place.feature == places[0].feature + place.lane;
    };
    if (Size(places.size()) == kernels_->lanes &&
        std::all_of(places.begin(), places.end(), follows)) {
      if (!Reaches(places[0], true) || moves_.back().to + moves_.back().copied != to) {
        Begin(places[0], to);
      }
      moves_.back().copied += kernels_->lanes;
      return;
    }
    std::sort(places.begin(), places.end(), [](const Place& a, const Place& b) {
      return std::pair(a.source, a.feature) < std::pair(b.source, b.feature);
    });
    Begin(places.empty() ? Place{} : places[0], to);
    for (const Place& place : places) {
      if (!Reaches(place, false)) Begin(place, to).kept = 0xffff;
      moves_.back().taken |= 1 << place.lane;
      moves_.back().places[place.lane] = place.feature - moves_.back().from;
    }
  }

  Move& Begin(const Place& first, Size to) {
    using Int = std::int32_t;
    return moves_.emplace_back(Move{Int(first.source), Int(first.feature), Int(to), 0, 0, 0, {}});
  }

  // Whether the last move can read that place too.
  bool Reaches(const Place& place, bool by_copy) const {
    if (moves_.empty() || moves_.back().source != place.source) return false;
    const Size offset = place.feature - moves_.back().from;
    return by_copy ? offset == moves_.back().copied : offset < kernels_->window;
  }

  const Kernels* kernels_ = nullptr;
  Size outputs_ = 0;
  std::vector<Move> moves_;
};

}  // namespace compressproj
