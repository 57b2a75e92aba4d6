// The part of TensorFlow's C API that the ops use, looked up in the running TensorFlow.
//
// That API has a stable ABI. So the library builds without TensorFlow installed, and one build
// serves all its versions. A test compares these declarations with TensorFlow's headers.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

struct TF_OpDefinitionBuilder;
struct TF_KernelBuilder;
struct TF_OpKernelConstruction;
struct TF_OpKernelContext;
struct TF_ShapeInferenceContext;
struct TF_Tensor;
struct TF_AllocatorAttributes;
struct TSL_Status;

namespace compressproj {

enum DataType : unsigned { kFloat = 1, kUint8 = 4 };
enum StatusCode : unsigned { kOk = 0, kInvalidArgument = 3, kResourceExhausted = 8 };

struct AllocatorAttributes {
  std::size_t struct_size = sizeof(std::size_t) + 1;
  unsigned char on_host = 1;
};

// Finds functions in one of TensorFlow's libraries, which Python has loaded already.
class TfLibrary {
 protected:
  TfLibrary(const char* on_linux, const char* on_macos) {
    for (const char* name : {on_linux, on_macos}) {
      if (void* library = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) library_ = library;
    }
  }

  struct Symbol {
    void* address;
    template <typename F>
    operator F*() const {
      return reinterpret_cast<F*>(address);
    }
  };

  Symbol Find(const char* name) const {
    void* address = dlsym(library_, name);
    if (!address) throw std::runtime_error(std::string("TensorFlow lacks ") + name);
    return {address};
  }

 private:
  void* library_ = RTLD_DEFAULT;
};

class TfApi : private TfLibrary {
 public:
  TfApi() : TfLibrary("libtensorflow_framework.so.2", "@rpath/libtensorflow_framework.2.dylib") {}

  using Status = TSL_Status;
  using Definition = TF_OpDefinitionBuilder;
  using Construction = TF_OpKernelConstruction;
  using Context = TF_OpKernelContext;
  using ShapeFunction = void(TF_ShapeInferenceContext*, Status*);

  Status* (*NewStatus)() = Find("TF_NewStatus");
  void (*DeleteStatus)(Status*) = Find("TF_DeleteStatus");
  void (*SetStatus)(Status*, StatusCode, const char*) = Find("TF_SetStatus");
  StatusCode (*GetCode)(const Status*) = Find("TF_GetCode");
  const char* (*Message)(const Status*) = Find("TF_Message");

  Definition* (*NewDefinition)(const char*) = Find("TF_NewOpDefinitionBuilder");
  void (*AddInput)(Definition*, const char*) = Find("TF_OpDefinitionBuilderAddInput");
  void (*AddOutput)(Definition*, const char*) = Find("TF_OpDefinitionBuilderAddOutput");
  void (*AddAttr)(Definition*, const char*) = Find("TF_OpDefinitionBuilderAddAttr");
  void (*SetShapeFunction)(Definition*, ShapeFunction*) =
      Find("TF_OpDefinitionBuilderSetShapeInferenceFunction");
  ShapeFunction* SetUnknownShape = Find("TF_ShapeInferenceContextSetUnknownShape");
  void (*RegisterDefinition)(Definition*, Status*) = Find("TF_RegisterOpDefinition");

  TF_KernelBuilder* (*NewKernel)(const char*, const char*, void* (*)(Construction*),
                                 void (*)(void*, Context*),
                                 void (*)(void*)) = Find("TF_NewKernelBuilder");
  void (*RegisterKernel)(const char*, TF_KernelBuilder*,
                         Status*) = Find("TF_RegisterKernelBuilder");
  void (*GetAttrSize)(Construction*, const char*, std::int32_t*, std::int32_t*,
                      Status*) = Find("TF_OpKernelConstruction_GetAttrSize");
  void (*GetInt)(Construction*, const char*, std::int64_t*,
                 Status*) = Find("TF_OpKernelConstruction_GetAttrInt64");
  void (*GetInts)(Construction*, const char*, std::int64_t*, int,
                  Status*) = Find("TF_OpKernelConstruction_GetAttrInt64List");
  void (*GetBool)(Construction*, const char*, unsigned char*,
                  Status*) = Find("TF_OpKernelConstruction_GetAttrBool");
  void (*GetString)(Construction*, const char*, char*, std::size_t,
                    Status*) = Find("TF_OpKernelConstruction_GetAttrString");
  void (*GetFloat)(Construction*, const char*, float*,
                   Status*) = Find("TF_OpKernelConstruction_GetAttrFloat");

  void (*Fail)(Context*, Status*) = Find("TF_OpKernelContext_Failure");
  void (*GetInput)(Context*, int, TF_Tensor**, Status*) = Find("TF_GetInput");
  TF_Tensor* (*AllocateOutput)(Context*, int, DataType, const std::int64_t*, int, std::size_t,
                               Status*) = Find("TF_AllocateOutput");
  TF_Tensor* (*ForwardInput)(Context*, const int*, int, int, const std::int64_t*, int, int*,
                             Status*) = Find("TF_ForwardInputOrAllocateOutput");
  TF_Tensor* (*AllocateTemp)(Context*, DataType, const std::int64_t*, int, AllocatorAttributes*,
                             Status*) = Find("TF_AllocateTemp");

  int (*NumDims)(const TF_Tensor*) = Find("TF_NumDims");
  std::int64_t (*Dim)(const TF_Tensor*, int) = Find("TF_Dim");
  void* (*TensorData)(const TF_Tensor*) = Find("TF_TensorData");
  DataType (*TensorType)(const TF_Tensor*) = Find("TF_TensorType");
  std::size_t (*TensorBytes)(const TF_Tensor*) = Find("TF_TensorByteSize");
  void (*DeleteTensor)(TF_Tensor*) = Find("TF_DeleteTensor");
};

inline const TfApi& Tf() {
  static const TfApi api;
  return api;
}

}  // namespace compressproj
