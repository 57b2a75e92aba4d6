// TensorFlow's C API as C++: attributes, tensors, scratch memory, and errors as exceptions.
#pragma once

#include <algorithm>
#include <atomic>
#include <initializer_list>
#include <memory>
#include <new>
#include <vector>

#include "engine.h"
#include "tf_api.h"

namespace compressproj {

using Dims = std::vector<Size>;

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

// Those of any of the ops. What an op does not have stays empty.
struct Attributes {
  explicit Attributes(TfApi::Construction* construction) {
    const auto list = [&](const char* name) {
      std::int32_t count = 0, unused;
      Tf().GetAttrSize(construction, name, &count, &unused, Status());
      Dims values(count > 0 ? count : 0);
      if (count > 0) Tf().GetInts(construction, name, values.data(), count, Status());
      return values;
    };
    layout = list("layout");
    projection_layout = list("projection_layout");
    options = list("options");
    Tf().GetInt(construction, "isa", &isa, Status());
    Tf().GetInt(construction, "threads", &threads, Status());
    Tf().GetInt(construction, "transposed", &transposed, Status());
    Tf().GetFloat(construction, "cap", &cap, Status());
    Tf().GetFloat(construction, "clip", &clip, Status());
  }

  Dims layout, projection_layout, options;
  Size isa = 0, threads = 1, transposed = 0;
  float cap = 0, clip = 0;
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

  // Null for the empty vector, which stands for an input that is not given.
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

// Unless it is negative, all memory that an op takes is first filled with this byte. Tests set it
// to find what an op reads, or hands back, without having written it.
inline std::atomic<int> poison{-1};

// One run of an op. Its context keeps the inputs and outputs alive.
class Call {
 public:
  explicit Call(TfApi::Context* context) : context_(context) {}

  Input input(int index) const {
    TF_Tensor* tensor = nullptr;
    Tf().GetInput(context_, index, &tensor, status_);
    const Handle handle = Own(tensor);
    Dims dims(Tf().NumDims(tensor));
    for (std::size_t i = 0; i < dims.size(); ++i) dims[i] = Tf().Dim(tensor, i);
    return {dims, Tf().TensorData(tensor)};
  }

  float* Output(int index, const Dims& dims) const {
    const Size bytes = Count(dims) * 4;
    const Handle output =
        Own(Tf().AllocateOutput(context_, index, kFloat, dims.data(), dims.size(), bytes, status_));
    Poison(output, bytes);
    return Floats(output);
  }

  // Takes over the memory of input 0, if nothing else reads that.
  float* OutputInPlace(int index, const Dims& dims) const {
    const int candidate = 0;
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
  Handle Own(TF_Tensor* tensor) const {
    Handle handle(tensor, Tf().DeleteTensor);
    status_.Check();
    return handle;
  }

  static void Poison(const Handle& handle, Size bytes) {
    const int byte = poison.load(std::memory_order_relaxed);
    if (byte < 0) return;
    std::fill_n(static_cast<unsigned char*>(Tf().TensorData(handle.get())), bytes, byte);
  }

  static float* Floats(const Handle& handle) {
    return static_cast<float*>(Tf().TensorData(handle.get()));
  }

  TfApi::Context* const context_;
  const Status status_;
};

// TensorFlow's allocator keeps its pages mapped, which matters at these sizes.
class TfWorkspace : public Workspace {
 public:
  TfWorkspace(const Call& call, Size threads, double work)
      : Workspace(threads, work), call_(call) {}

 private:
  void* AllocateBytes(Size bytes) override {
    held_.push_back(call_.Temporary(bytes > 0 ? bytes : 1));
    return Tf().TensorData(held_.back().get());
  }

  const Call& call_;
  std::vector<Handle> held_;
};

using Compute = void(const Attributes&, const Call&);

template <Compute compute>
void RunOp(void* attributes, TfApi::Context* context) {
  const auto fail = [&](StatusCode code, const char* message) {
    const Status status;
    Tf().SetStatus(status, code, message);
    Tf().Fail(context, status);
  };
  try {
    compute(*static_cast<Attributes*>(attributes), Call(context));
  } catch (const std::bad_alloc&) {
    fail(kResourceExhausted, "Out of memory; use a smaller batch, sequence or matrix.");
  } catch (const std::exception& error) {
    fail(kInvalidArgument, error.what());
  }
}

using Specs = std::vector<const char*>;

template <Compute compute>
void RegisterOp(const char* name, std::initializer_list<Specs> inputs, const Specs& outputs,
                const Specs& attributes) {
  const Status status;
  auto* definition = Tf().NewDefinition(name);
  for (const Specs& group : inputs) {
    for (const char* spec : group) Tf().AddInput(definition, spec);
  }
  for (const char* spec : outputs) Tf().AddOutput(definition, spec);
  for (const char* spec : {"layout: list(int)", "isa: int", "threads: int"})
    Tf().AddAttr(definition, spec);
  for (const char* spec : attributes) Tf().AddAttr(definition, spec);
  Tf().SetShapeFunction(definition, Tf().SetUnknownShape);  // The Python wrappers set the shapes.
  Tf().RegisterDefinition(definition, status);
  status.Check();
  const auto create = [](TfApi::Construction* construction) -> void* {
    return new Attributes(construction);
  };
  const auto destroy = [](void* created) { delete static_cast<Attributes*>(created); };
  Tf().RegisterKernel(name, Tf().NewKernel(name, "CPU", create, RunOp<compute>, destroy), status);
  status.Check();
}

}  // namespace compressproj
