// The autograd Function behind every primitive.
//
// It is a TraceableFunction, like those of torch's own operators, and not a subclass of
// torch::autograd::Function, which torch.func and forward mode refuse. The primitives are linear in
// their data and come in adjoint pairs, so each derivative is a call to another primitive, and
// derivatives of any order follow.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/FunctionRef.h>

#include "operator.h"

namespace torchmask {

using Tensors = std::vector<Tensor>;

// What a pullback is given.
struct Gradient {
  // Dense, or undefined if the loss does not depend on that result. A sole result always has one.
  Tensor of_result(int k = 0) const;

  Tensors as_given;          // For each result. One may be sparse, as after an embedding.
  Tensors saved;             // The saved tensors, then the saved results.
  std::vector<bool> wanted;  // For each input.
};

// One gradient for each input. Autograd sums away broadcast dims and casts.
using Pullback = std::function<Tensors(const Gradient&)>;

// What autograd keeps for the pullback.
struct Saved {
  Saved(const Tensor& tensor) : tensors(tensor) {}
  Saved(TensorList tensors, c10::ArrayRef<int> results = {}) : tensors(tensors), results(results) {}

  TensorList tensors;
  c10::ArrayRef<int> results;  // By their places.
};

// Undefined tensors are allowed in all of these lists.
bool requires_grad(TensorList inputs);
bool has_tangent(TensorList inputs);

// Without its tangent, for use in a pushforward.
inline Tensor primal_of(const Tensor& tensor) {
  return tensor.defined() ? tensor._fw_primal(0) : tensor;
}

// The part of `differentiable` that is not a template.
void record(const char* name, TensorList inputs, Saved saved, c10::function_ref<Tensors()> forward,
            c10::function_ref<Tensors(const Tensors&)> pushforward, Pullback pullback);

inline Tensors as_list(Tensor result) { return {std::move(result)}; }

template <class... Results>
Tensors as_list(const std::tuple<Results...>& results) {
  return std::apply([](const auto&... result) { return Tensors{result...}; }, results);
}

// Runs `forward` below autograd and records its derivatives. It returns a tensor, which may be
// inputs[0] changed in place, or a tuple of tensors. `pushforward` returns their tangents in the
// same form, from those of the inputs, where an input that has none gives zeros.
template <class Forward, class Pushforward, class PullbackFunction>
auto differentiable(const char* name, TensorList inputs, Saved saved, const Forward& forward,
                    const Pushforward& pushforward, const PullbackFunction& pullback) {
  decltype(forward()) results;
  if (requires_grad(inputs) || has_tangent(inputs)) {
    record(
        name, inputs, saved, [&] { return as_list(results = forward()); },
        [&](const Tensors& tangents) { return as_list(pushforward(tangents)); }, pullback);
  } else {
    const at::AutoDispatchBelowADInplaceOrView below;
    results = forward();
  }
  return results;
}

// Whether vmap or another of torch.func's transforms is running.
bool is_transforming();

// Whether hooks pack what autograd saves, as under checkpointing. Such code may run twice.
bool has_saved_tensor_hooks();

// Whether a tensor is not fake, not a subclass and not under a torch.func transform.
bool has_real_data(const Tensor& tensor);

// Whether a kernel can use the tensor's memory as it is, without passing through the dispatcher.
bool holds_its_values(const Tensor& tensor);

}  // namespace torchmask
