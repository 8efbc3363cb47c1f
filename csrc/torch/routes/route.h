// How one of torch's ops gets a route.
//
// An adapter has the signature of torch's op. It calls torchmask's function, or returns nothing to
// leave the call to torch. It must do that for whatever torch would refuse, warn of or lay out
// otherwise. Where torchmask refuses the arguments it has written nothing, so torch then runs, and
// raises its own error. Any other error of torchmask's reaches the caller.
#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "../support/autograd.h"
#include "switches.h"

namespace torchmask::routes {

using Key = c10::DispatchKey;
using Indexing = c10::List<OptionalTensor>;

// A dense tensor of an everyday dtype, on the CPU or a GPU, with no dispatch keys but `allowed`.
inline bool is_plain(const Tensor& tensor, c10::DispatchKeySet allowed = {}) {
  constexpr c10::DispatchKeySet kPlain({Key::CPU, Key::CUDA, Key::AutogradCPU, Key::AutogradCUDA,
                                        Key::ADInplaceOrView, Key::AutocastCPU, Key::AutocastCUDA});
  if (!tensor.defined() || !(kPlain | allowed).has_all(tensor.key_set())) return false;
  const ScalarType dtype = tensor.scalar_type();
  return (dtype <= at::kBool && dtype != at::kComplexHalf) || dtype == at::kBFloat16;
}

// Calls `test` on the tensors among an op's arguments until one passes.
template <class Test, class Argument>
bool any_tensor(const Test& test, const Argument& argument) {
  if constexpr (std::is_same_v<Argument, Tensor>) {
    return test(argument);
  } else if constexpr (std::is_same_v<Argument, OptionalTensor>) {
    return argument && argument->defined() && test(*argument);
  } else if constexpr (std::is_same_v<Argument, Indexing>) {
    for (const OptionalTensor entry : argument) {
      if (any_tensor(test, entry)) return true;
    }
  }
  return false;
}

// A compiler traces with one of torch's own modes, and its graph must hold torch's ops.
inline bool is_being_traced() {
  using Mode = c10::impl::TorchDispatchModeKey;
  using Modes = c10::impl::TorchDispatchModeTLS;
  return Modes::any_modes_set() && (Modes::get_mode(Mode::FAKE) || Modes::get_mode(Mode::PROXY) ||
                                    Modes::get_mode(Mode::FUNCTIONAL));
}

// The target of an in-place adapter. Below autograd, torch counts the change of version itself.
inline Tensor writable(const Tensor& self) {
  return c10::GradMode::is_enabled() ? self : self.variable_data();
}

enum Level {
  // Just above the back ends. torch's derivative stays, and its own calls are routed in turn.
  kBelowAutograd,
  // Also above autograd, where torchmask's derivative equals torch's and is faster.
  kWithDerivative,
};

// A mode should see torch's own ops, which are then routed below it. Saved-tensor hooks must see
// what torch saves, since a checkpoint compares that between two runs that may lie on either side
// of a switch.
inline bool may_replace_derivative() {
  return is_on() && !is_transforming() && !has_saved_tensor_hooks() &&
         !c10::impl::TorchDispatchModeTLS::any_modes_set();
}

template <class Op, auto Adapter, class Signature = typename Op::schema>
class Route;

template <class Op, auto Adapter, class Result, class... Args>
class Route<Op, Adapter, Result(Args...)> {
 public:
  static void add(torch::Library& aten, Level level, const char* counted_as = nullptr) {
    name_counts(counted_as);
    aten.impl(full_name().c_str(), torch::dispatch(Key::BackendSelect, TORCH_FN(below_autograd)));
    if (level == kBelowAutograd) return;
    for (const Key key : {Key::AutogradCPU, Key::AutogradCUDA}) {
      aten.impl(full_name().c_str(), torch::dispatch(key, TORCH_FN(above_autograd)));
    }
  }

  // For a dropout, which torch composes of other ops in `Original`. torch.func has a second kernel
  // for it, which comes before all transforms.
  template <Result (*Original)(Args...)>
  static void replace(torch::Library& aten) {
    name_counts(nullptr);
    aten.impl(full_name().c_str(),
              torch::dispatch(Key::CompositeImplicitAutograd, &composite<Original>));
    const c10::OperatorHandle op = handle();
    transforms_kernel_.emplace(op.getComputedKernelForDispatchKey(kBeforeTransforms));
    aten.impl(full_name().c_str(), torch::dispatch(kBeforeTransforms, TORCH_FN(before_transforms)));
  }

 private:
  using Outcome = decltype(Adapter(std::declval<Args>()...));

  static constexpr Key kBeforeTransforms = Key::FuncTorchDynamicLayerFrontMode;

  static c10::OperatorHandle handle() {
    return c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
  }

  static std::string full_name() {
    return *Op::overload_name ? c10::str(Op::name, ".", Op::overload_name) : Op::name;
  }

  static void name_counts(const char* name) {
    counts_ = &counts_of(name ? name : Op::name + strlen("aten::"));
  }

  static Outcome attempt(Args... args) {
    try {
      Outcome outcome = Adapter(args...);
      if (outcome) ++counts_->routed;
      return outcome;
    } catch (const Refusal&) {
      return {};
    }
  }

  template <class First, class... Rest>
  static Result deliver(Outcome& outcome, First& first, Rest&...) {
    if constexpr (std::is_reference_v<Result>) {
      return first;
    } else {
      return std::move(*outcome);
    }
  }

  static bool are_plain(const Args&... args) {
    return !(any_tensor([](const Tensor& tensor) { return !is_plain(tensor); }, args) || ...);
  }

  static Result below_autograd(c10::DispatchKeySet keys, Args... args) {
    if (is_on()) {
      if (are_plain(args...)) {
        const c10::AutoGradMode no_grad(false);
        const c10::AutoFwGradMode no_tangents(false);
        if (Outcome outcome = attempt(args...)) return deliver(outcome, args...);
      }
      ++counts_->left;
    }
    return Op::redispatch(
        keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, Key::BackendSelect), args...);
  }

  static Result above_autograd(c10::DispatchKeySet keys, Args... args) {
    if ((any_tensor([](const Tensor& tensor) { return requires_grad(tensor); }, args) || ...) &&
        are_plain(args...) && may_replace_derivative()) {
      if (Outcome outcome = attempt(args...)) return deliver(outcome, args...);
    }
    // torch registers one autograd kernel for all devices, so another device's key still finds it.
    return Op::redispatch((keys & c10::after_autograd_keyset).add(Key::AutogradOther), args...);
  }

  template <Result (*Original)(Args...)>
  static Result composite(Args... args) {
    if (Outcome outcome = attempt(args...)) return deliver(outcome, args...);
    if (is_on()) ++counts_->left;
    return Original(args...);
  }

  static Result before_transforms(c10::DispatchKeySet keys, Args... args) {
    if (Outcome outcome = attempt(args...)) return deliver(outcome, args...);
    if (is_on()) ++counts_->left;
    torch::jit::Stack stack{args...};
    transforms_kernel_->callBoxed(handle(), keys, &stack);
    Outcome outcome = stack[0].toTensor();
    return deliver(outcome, args...);
  }

  inline static Counts* counts_;
  inline static std::optional<c10::SafeKernelFunction> transforms_kernel_;
};

}  // namespace torchmask::routes
