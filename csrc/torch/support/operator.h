// Operators come in two kinds.
//
// A function is what Python calls. It checks its arguments and arranges them for primitives, in
// terms that torch can trace, so it needs no derivative, fake or batching rule of its own.
//
// A primitive, whose name starts with an underscore, has one implementation for the CPU, CUDA and
// meta devices. It allocates the result and, unless the tensors are meta, hands jobs to a back end.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "refusal.h"

namespace torchmask {

using at::Scalar;
using at::ScalarType;
using at::Tensor;
using at::TensorList;
using c10::SymInt;
using Shape = c10::SymIntArrayRef;
using OptionalShape = at::OptionalSymIntArrayRef;
using OptionalSize = std::optional<SymInt>;
using OptionalTensor = std::optional<Tensor>;

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

inline Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

// Calls an operator through the dispatcher.
template <class Signature>
class Operator;

template <class Result, class... Args>
class Operator<Result(Args...)> {
 public:
  explicit Operator(const char* name) : name_(name) {}

  Result operator()(Args... args) const {
    std::call_once(found_, [this] {
      handle_ = c10::Dispatcher::singleton()
                    .findSchemaOrThrow(("torchmask::" + std::string(name_)).c_str(), "")
                    .template typed<Result(Args...)>();
    });
    return handle_->call(std::forward<Args>(args)...);
  }

 private:
  const char* name_;
  mutable std::once_flag found_;
  mutable std::optional<c10::TypedOperatorHandle<Result(Args...)>> handle_;
};

// The same for a function, with no signature spelt out, at the price of boxing its arguments. Those
// that are left out take their defaults. The result is undefined if the function has none.
template <class... Args>
Tensor call(const std::string& name, const Args&... args) {
  const auto handle =
      c10::Dispatcher::singleton().findSchemaOrThrow(("torchmask::" + name).c_str(), "");
  torch::jit::Stack stack{c10::IValue(args)...};
  for (const auto& omitted : c10::ArrayRef(handle.schema().arguments()).slice(sizeof...(args)))
    stack.push_back(omitted.default_value().value());
  handle.callBoxed(stack);
  return stack.empty() ? Tensor() : stack[0].toTensor();
}

constexpr std::nullopt_t kNone = std::nullopt;

inline std::string name_in(std::string_view schema) {
  return std::string(schema.substr(0, schema.find('(')));
}

template <class Function>
void define_function(torch::Library& library, const char* schema, Function function,
                     std::vector<at::Tag> tags = {}) {
  tags.push_back(at::Tag::pt2_compliant_tag);
  library.def(torch::schema(schema), std::as_const(tags));
  // Each transform must see the primitives. So must vmap when no argument is batched, for randint.
  // So must torch's fallbacks for conjugated, negated and zero tensors, which in inference mode
  // would come first, and which corrupt memory around an in-place op that returns nothing.
  using Key = c10::DispatchKey;
  for (Key key :
       {Key::CompositeImplicitAutograd, Key::FuncTorchBatchedDecomposition, Key::FuncTorchVmapMode,
        Key::Functionalize, Key::Conjugate, Key::Negative, Key::ZeroTensor}) {
    library.impl(name_in(schema).c_str(), torch::dispatch(key, function));
  }
}

template <class Kernel, class Autograd>
void define_primitive(torch::Library& library, const char* schema, Kernel kernel,
                      Autograd autograd) {
  library.def(torch::schema(schema), {at::Tag::pt2_compliant_tag});
  const std::string name = name_in(schema);
  for (auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    library.impl(name.c_str(), torch::dispatch(key, kernel));
  }
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd, std::move(autograd)));
}

// For a primitive whose result is not differentiable.
template <class Kernel>
void define_primitive(torch::Library& library, const char* schema, Kernel kernel) {
  define_primitive(library, schema, kernel, torch::CppFunction::makeFallthrough());
}

}  // namespace torchmask
