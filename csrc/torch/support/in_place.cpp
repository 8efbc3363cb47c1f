#include "in_place.h"

#include <ATen/functorch/BatchedTensorImpl.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "autograd.h"
#include "memory.h"
#include "shapes.h"

namespace torchmask {
namespace {

// The tensor under vmap's wrappers, with its batch dims.
const Tensor& unwrapped(const Tensor& tensor) {
  const auto* batched = at::functorch::maybeGetBatchedImpl(tensor);
  return batched ? unwrapped(batched->value()) : tensor;
}

// Whether two elements may share an address: some dim's stride is within the span of the dims
// inside it. torch's own test sees only a stride of 0, and misses the overlapping windows of
// unfold.
bool may_overlap(const Tensor& wrapped) {
  const Tensor& tensor = unwrapped(wrapped);
  if (is_surely_contiguous(tensor)) return false;
  const Shape sizes = tensor.sym_sizes(), strides = tensor.sym_strides();
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (!TORCH_GUARD_OR_FALSE(sizes[d].sym_gt(1))) continue;
    SymInt reach = 0;
    for (size_t inner = 0; inner < sizes.size(); ++inner) {
      if (inner != d && TORCH_GUARD_OR_FALSE(strides[inner].sym_le(strides[d]))) {
        reach += (sizes[inner] - 1) * strides[inner];
      }
    }
    if (TORCH_GUARD_OR_FALSE(strides[d].sym_le(reach))) return true;
  }
  return false;
}

}  // namespace

bool prepare_to_write(const char* op, const Tensor& target, std::initializer_list<Tensor*> others) {
  TM_CHECK(!may_overlap(target), op,
           ": several elements of input may share one memory location, as after expand() or "
           "unfold(), so it cannot be changed in place; clone() it first");
  if (!holds_its_values(target)) return false;
  TM_CHECK(!target.is_inference() || c10::InferenceMode::is_enabled(), op,
           ": an inference tensor cannot be changed in place outside inference mode");
  bool needs_gradient = requires_grad(target);
  for (Tensor* other : others) {
    if (!other->defined()) continue;
    if (!has_real_data(*other) || has_tangent(*other)) return false;
    if (!holds_its_values(*other) || share_memory(target, *other)) *other = other->clone();
    needs_gradient |= requires_grad(*other);
  }
  torch::autograd::check_inplace(target, needs_gradient);
  return true;
}

void mark_changed(const Tensor& target) {
  target.mutable_data_ptr();  // Gives a copy-on-write tensor memory of its own.
  torch::autograd::impl::bump_version(target);
}

}  // namespace torchmask
