#include "memory.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <sys/mman.h>

namespace torchmask {
namespace {

// A fresh CPU output of many megabytes spends more time in page faults than in its kernel. Huge
// pages take 512 times fewer.
Tensor with_huge_pages(Tensor tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (tensor.is_cpu() && !tensor.key_set().has(c10::DispatchKey::Python) &&
      tensor.nbytes() >= 2 * kHugePage) {
    const auto begin = reinterpret_cast<uintptr_t>(tensor.data_ptr());
    const uintptr_t first = (begin + kHugePage - 1) / kHugePage * kHugePage;
    const uintptr_t last = (begin + tensor.nbytes()) / kHugePage * kHugePage;
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  }
#endif
  return tensor;
}

}  // namespace

Tensor allocate(Shape shape, const at::TensorOptions& options) {
  return with_huge_pages(at::empty_symint(shape, options));
}

Tensor allocate_columns(const SymInt& rows, int64_t columns, const at::TensorOptions& options) {
  return with_huge_pages(at::empty_strided_symint({rows, columns}, {1, rows.max(1)}, options));
}

Tensor allocate_like(const Tensor& model, ScalarType dtype) {
  const auto options = model.options().dtype(dtype);
  if (model.unsafeGetTensorImpl()->has_symbolic_sizes_strides() || !model.is_contiguous()) {
    return with_huge_pages(at::empty_like(model, options));
  }
  return with_huge_pages(at::empty_strided(model.sizes(), model.strides(), options));
}

Tensor expanded_zeros(Shape shape, const at::TensorOptions& options) {
  return at::zeros({}, options).expand_symint(shape);
}

Tensor convert(const Tensor& tensor, const at::TensorOptions& options) {
  if (!tensor.is_cpu() || options.device().is_cpu()) return tensor.to(options);
  // The caller's memory may be pinned, and change before the GPU reads it. A copy is pageable, and
  // CUDA reads pageable memory before an asynchronous upload returns.
  return tensor.to(options.dtype(), false, /*copy=*/true).to(options, /*non_blocking=*/true);
}

// By address, since tensors made from one NumPy array or DLPack capsule have separate storages.
bool share_memory(const Tensor& a, const Tensor& b) {
  if (a.device() != b.device()) return false;
  const auto* a_begin = static_cast<const char*>(a.storage().data());
  const auto* b_begin = static_cast<const char*>(b.storage().data());
  return a_begin < b_begin + b.storage().nbytes() && b_begin < a_begin + a.storage().nbytes();
}

}  // namespace torchmask
