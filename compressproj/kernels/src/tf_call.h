// One call of an op, in C++: its inputs and outputs by name, and its errors as exceptions.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <string_view>
#include <vector>

#include "base/sizes.h"
#include "settings.h"
#include "tf_api.h"

namespace compressproj {

using Dims = std::vector<Size>;
using Plans = std::vector<std::shared_ptr<const void>>;  // See base/plans.h.

// An input, an output or an attribute, which TensorFlow declares as "name: type".
struct Argument {
  std::string_view name, type;
};
using Arguments = std::vector<Argument>;

struct Signature {
  const char* name;
  Arguments inputs, outputs, attributes;
};

class Status {
 public:
  operator TfApi::Status*() const { return status_.get(); }

  void Check() const {
    const StatusCode code = Tf().GetCode(*this);
    if (code == kResourceExhausted) throw std::bad_alloc();
    if (code != kOk) throw std::invalid_argument(Tf().Message(*this));
  }

 private:
  std::unique_ptr<TfApi::Status, void (*)(TfApi::Status*)> status_{Tf().NewStatus(),
                                                                   Tf().DeleteStatus};
};

inline Size Count(const Dims& dims) {
  Size count = 1;
  for (const Size dim : dims) {
    if (__builtin_mul_overflow(count, dim, &count) || count > Size{1} << 56) throw std::bad_alloc();
  }
  return count;
}

struct Input {
  Dims dims;
  const void* data;

  static Input Of(const TF_Tensor* tensor) {
    Dims dims(Tf().NumDims(tensor));
    for (std::size_t i = 0; i < dims.size(); ++i) dims[i] = Tf().Dim(tensor, i);
    return {dims, Tf().TensorData(tensor)};
  }

  template <typename T = float>
  const T* As() const {
    return static_cast<const T*>(data);
  }

  template <typename T = float>
  const T* Shaped(const Dims& expected, const char* name) const {
    if (dims == expected) return As<T>();
    throw std::invalid_argument(name + (" must have the shape " + Text(expected)) + ", got " +
                                Text(dims) + ".");
  }

  // Returns null for the empty vector, which stands for an input that is not given.
  template <typename T = float>
  const T* Optional(const Dims& expected, const char* name) const {
    return dims == Dims{0} ? nullptr : Shaped<T>(expected, name);
  }

  static std::string Text(const Dims& dims) {
    std::string text;
    for (const Size dim : dims) text += (text.empty() ? "" : ", ") + std::to_string(dim);
    return "[" + text + "]";
  }
};

using Handle = std::unique_ptr<TF_Tensor, void (*)(TF_Tensor*)>;

// TensorFlow's context keeps the inputs and outputs alive.
class Call {
 public:
  Call(const Signature& signature, TfApi::Context* context)
      : signature_(signature), context_(context) {}

  Input input(std::string_view name) const {
    TF_Tensor* tensor = nullptr;
    Tf().GetInput(context_, InputNumber(name), &tensor, status_);
    return Input::Of(Own(tensor).get());
  }

  // A list of inputs must come last. Its number is that of its first member.
  int InputNumber(std::string_view name) const { return Find(signature_.inputs, name); }

  TfApi::Context* context() const { return context_; }

  mutable Plans plans;  // Those that the call has used.

  float* Output(std::string_view name, const Dims& dims) const {
    const int index = Find(signature_.outputs, name);
    const Size bytes = Count(dims) * 4;
    const Handle output =
        Own(Tf().AllocateOutput(context_, index, kFloat, dims.data(), dims.size(), bytes, status_));
    Poison(output, bytes);
    return Floats(output);
  }

  // Takes over the memory of an input, if nothing else reads that.
  float* OutputInPlace(std::string_view name, std::string_view input, const Dims& dims) const {
    const int index = Find(signature_.outputs, name), candidate = InputNumber(input);
    int taken;
    const Handle output = Own(Tf().ForwardInput(context_, &candidate, 1, index, dims.data(),
                                                dims.size(), &taken, status_));
    if (taken != candidate) Poison(output, Count(dims) * 4);
    return Floats(output);
  }

  Handle Temporary(Size bytes) const {
    AllocatorAttributes attributes;
    Count({bytes});
    Handle temporary = Own(Tf().AllocateTemp(context_, kUint8, &bytes, 1, &attributes, status_));
    Poison(temporary, bytes);
    return temporary;
  }

 private:
  static int Find(const Arguments& arguments, std::string_view name) {
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].name == name) return static_cast<int>(i);
    }
    throw std::logic_error("The op has no argument named " + std::string(name) + ".");
  }

  Handle Own(TF_Tensor* tensor) const {
    Handle handle(tensor, Tf().DeleteTensor);
    status_.Check();
    return handle;
  }

  static void Poison(const Handle& handle, Size bytes) {
    const int byte = settings.poison.load(std::memory_order_relaxed);
    if (byte < 0) return;
    std::fill_n(static_cast<unsigned char*>(Tf().TensorData(handle.get())), bytes, byte);
  }

  static float* Floats(const Handle& handle) {
    return static_cast<float*>(Tf().TensorData(handle.get()));
  }

  const Signature& signature_;
  TfApi::Context* const context_;
  const Status status_;
};

}  // namespace compressproj
