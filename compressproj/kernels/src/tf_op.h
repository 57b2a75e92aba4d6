// Registers a class as an op. The class has a static Declared, a constructor that takes the
// node's Attributes, and a const Run that takes a Call.
//
// Stored graphs refer to an op's inputs by their order, and to its outputs and attributes by their
// names, so none of those may change. A new attribute needs a default. An attribute may leave a
// signature: TensorFlow then logs it as unknown, but leaves it on the nodes that have it. The
// graphs of version 0.1 have three such, `isa`, `threads` and the loop's `options`.
#pragma once

#include <mutex>
#include <string>

#include "tf_call.h"

namespace compressproj {

// An attribute that the node does not have reads as zero, or as empty.
class Attributes {
 public:
  explicit Attributes(TfApi::Construction* construction) : construction_(construction) {}

  Size Int(const char* name) const { return Scalar(Tf().GetInt, name); }
  float Float(const char* name) const { return Scalar(Tf().GetFloat, name); }
  bool Bool(const char* name) const { return Scalar(Tf().GetBool, name); }

  Dims Ints(const char* name) const {
    std::int32_t count = 0, bytes = 0;
    Tf().GetAttrSize(construction_, name, &count, &bytes, Status());
    Dims values(std::max(count, 0));
    if (count > 0) Tf().GetInts(construction_, name, values.data(), count, Status());
    return values;
  }

  std::string String(const char* name) const {
    std::int32_t count = 0, bytes = 0;
    Tf().GetAttrSize(construction_, name, &count, &bytes, Status());
    std::string text(std::max(bytes, 0), ' ');
    if (bytes > 0) Tf().GetString(construction_, name, text.data(), bytes, Status());
    return text;
  }

 private:
  template <typename T>
  T Scalar(void (*get)(TfApi::Construction*, const char*, T*, TfApi::Status*),
           const char* name) const {
    T value{};
    get(construction_, name, &value, Status());
    return value;
  }

  TfApi::Construction* const construction_;
};

// Returns N for a name that is not listed.
template <std::size_t N>
std::size_t IndexOf(const std::string_view (&names)[N], std::string_view name) {
  return std::find(names, names + N, name) - names;
}

inline Arguments operator+(Arguments first, const Arguments& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// An op in a graph. It holds the plans of its last call, so that the next one finds them.
template <typename Op>
struct Node {
  const Op op;
  std::mutex mutex{};
  Plans plans{};
};

template <typename Op>
void RunOp(void* given, TfApi::Context* context) {
  const auto fail = [&](StatusCode code, const char* message) {
    const Status status;
    Tf().SetStatus(status, code, message);
    Tf().Fail(context, status);
  };
  try {
    // This copy is never destroyed, because an op may still run while the process exits.
    static const Signature& signature = *new Signature(Op::Declared());
    auto& node = *static_cast<Node<Op>*>(given);
    const Call call(signature, context);
    node.op.Run(call);
    const std::lock_guard<std::mutex> lock(node.mutex);
    node.plans.swap(call.plans);
  } catch (const std::bad_alloc&) {
    fail(kResourceExhausted, "Out of memory; use a smaller batch, sequence or matrix.");
  } catch (const std::exception& error) {
    fail(kInvalidArgument, error.what());
  }
}

template <typename Op>
void RegisterOp() {
  const auto [name, inputs, outputs, attributes] = Op::Declared();
  const auto declared = [](const Argument& argument) {
    return std::string(argument.name).append(": ").append(argument.type);
  };
  const Status status;
  auto* definition = Tf().NewDefinition(name);
  for (const Argument& input : inputs) Tf().AddInput(definition, declared(input).c_str());
  for (const Argument& output : outputs) Tf().AddOutput(definition, declared(output).c_str());
  for (const Argument& attribute : attributes)
    Tf().AddAttr(definition, declared(attribute).c_str());
  Tf().SetShapeFunction(definition, Tf().SetUnknownShape);  // The Python wrappers set the shapes.
  Tf().RegisterDefinition(definition, status);
  status.Check();
  const auto create = [](TfApi::Construction* construction) -> void* {
    return new Node<Op>{Op(Attributes(construction))};
  };
  const auto destroy = [](void* node) { delete static_cast<Node<Op>*>(node); };
  Tf().RegisterKernel(name, Tf().NewKernel(name, "CPU", create, RunOp<Op>, destroy), status);
  status.Check();
}

}  // namespace compressproj
