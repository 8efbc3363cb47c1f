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

struct Gradient {
  Tensor of_result() const {
    return as_given.layout() == at::kStrided ? as_given : as_given.to_dense();
  }

  Tensor as_given;  // May be sparse, as after an embedding.
  Tensors saved;
  std::vector<bool> wanted;  // For each input.
};

// One gradient for each input. Autograd sums away broadcast dims and casts.
using Pullback = std::function<Tensors(const Gradient&)>;

// The result's tangent from the inputs'. An input that has none gives zeros.
using Pushforward = c10::function_ref<Tensor(const Tensors&)>;

// Undefined tensors are allowed in all of these lists.
bool requires_grad(TensorList inputs);
bool has_tangent(TensorList inputs);

Tensor record(const char* name, TensorList inputs, TensorList saved,
              c10::function_ref<Tensor()> forward, Pushforward pushforward, Pullback pullback);

// Runs `forward` below autograd and records its derivatives. It may return inputs[0], changed.
template <class Forward, class PullbackFunction>
Tensor differentiable(const char* name, TensorList inputs, TensorList saved, const Forward& forward,
                      Pushforward pushforward, const PullbackFunction& pullback) {
  if (requires_grad(inputs) || has_tangent(inputs)) {
    return record(name, inputs, saved, forward, pushforward, pullback);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  return forward();
}

// Whether vmap or another of torch.func's transforms is running.
bool is_transforming();

// Whether a tensor is not fake, not a subclass and not under a torch.func transform.
bool has_real_data(const Tensor& tensor);

}  // namespace torchmask
