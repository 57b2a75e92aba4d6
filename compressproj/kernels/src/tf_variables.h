// Lets an op write into the variables among its inputs.
//
// These functions of TensorFlow's C API are in another of its libraries than the rest, and it calls
// them experimental. So they are looked up apart, and no other op depends on them.
#pragma once

#include <cstring>
#include <numeric>

#include "base/require.h"
#include "tf_call.h"

struct TF_VariableInputLockHolder;

namespace compressproj {

class TfVariableApi : private TfLibrary {
 public:
  TfVariableApi() : TfLibrary("libtensorflow_cc.so.2", "@rpath/libtensorflow_cc.2.dylib") {}

  using Copy = void(TF_OpKernelContext*, TF_Tensor*, TF_Tensor*);

  void (*Lock)(TF_OpKernelContext*, bool, bool, const int*, std::size_t, Copy*,
               TF_VariableInputLockHolder**,
               TSL_Status*) = Find("TF_MaybeLockVariableInputMutexesInOrder");
  void (*Get)(TF_OpKernelContext*, int, bool, bool, bool, Copy*, TF_Tensor**,
              TSL_Status*) = Find("TF_GetInputTensorFromVariable");
  void (*Unlock)(TF_VariableInputLockHolder*) = Find("TF_ReleaseVariableInputLockHolder");
};

inline const TfVariableApi& TfVariables() {
  static const TfVariableApi api;
  return api;
}

// Holds the locks of the variables that are the inputs [first, first + count).
class LockedVariables {
 public:
  LockedVariables(const Call& call, int first, int count)
      : context_(call.context()), first_(first) {
    std::vector<int> inputs(count);
    std::iota(inputs.begin(), inputs.end(), first);
    TF_VariableInputLockHolder* locks = nullptr;
    TfVariables().Lock(context_, /*do_lock=*/true, /*sparse=*/false, inputs.data(), count, Copy,
                       &locks, status_);
    locks_.reset(locks);
    status_.Check();
  }

  // Returns the floats of a variable, which must have the shape `dims`. If a tensor that was read
  // from it is still alive, TensorFlow first gives the variable a copy of its own.
  float* Writable(int number, const Dims& dims) const {
    TF_Tensor* tensor = nullptr;
    TfVariables().Get(context_, first_ + number, /*lock_held=*/true, /*isVariantType=*/false,
                      /*sparse=*/false, Copy, &tensor, status_);
    const Handle handle(tensor, Tf().DeleteTensor);
    status_.Check();
    Require(Tf().TensorType(tensor) == kFloat, "A variable must be float32.");
    return const_cast<float*>(Input::Of(tensor).Shaped(dims, "A variable"));
  }

 private:
  static void Copy(TF_OpKernelContext*, TF_Tensor* from, TF_Tensor* to) {
    const Handle source(from, Tf().DeleteTensor), target(to, Tf().DeleteTensor);
    const std::size_t bytes = Tf().TensorBytes(from);
    if (bytes > 0) std::memcpy(Tf().TensorData(to), Tf().TensorData(from), bytes);
  }

  TfApi::Context* const context_;
  const int first_;
  const Status status_;
  std::unique_ptr<TF_VariableInputLockHolder, void (*)(TF_VariableInputLockHolder*)> locks_{
      nullptr, TfVariables().Unlock};
};

}  // namespace compressproj
