// Views of row-major arrays. In y = x W, a *row* of x or y is one example or one step, and its
// entries are its *features*: the matrix's inputs in x, and its outputs in y.
#pragma once

#include "base/sizes.h"

namespace compressproj {

template <typename T>
struct Rows {
  T* data;
  Size stride;

  T* operator[](Size row) const { return data + row * stride; }
  Rows At(Size row, Size column) const { return {data + row * stride + column, stride}; }
  operator Rows<const T>() const { return {data, stride}; }
};

using In = Rows<const float>;
using Out = Rows<float>;

}  // namespace compressproj
