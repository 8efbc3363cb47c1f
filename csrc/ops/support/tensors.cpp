#include "tensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>
#include <sys/mman.h>

#include <numeric>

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

SymInt product(Shape shape) {
  SymInt result = 1;
  for (const SymInt& size : shape) result *= size;
  return result;
}

at::IntArrayRef concrete(Shape shape) { return C10_AS_INTARRAYREF_SLOW(shape); }

// Where sizes depend on data, this assumes equality and has it checked at run time.
bool equal(const SymInt& a, const SymInt& b) { return a.sym_eq(b).expect_true(__FILE__, __LINE__); }

bool equal(Shape a, Shape b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const SymInt& x, const SymInt& y) { return equal(x, y); });
}

bool surely_equal(const SymInt& a, const SymInt& b) { return TORCH_GUARD_OR_FALSE(a.sym_eq(b)); }

bool is_surely_contiguous(const Tensor& tensor) {
  return TORCH_GUARD_OR_FALSE(tensor.sym_is_contiguous());
}

ShapeVector replace_dims(Shape shape, int64_t first, int64_t count, Shape replacement) {
  ShapeVector result(shape.begin(), shape.begin() + first);
  result.append(replacement.begin(), replacement.end());
  result.append(shape.begin() + first + count, shape.end());
  return result;
}

ShapeVector broadcast(const char* op, const char* a_name, Shape a, const char* b_name, Shape b) {
  const Shape longer = a.size() >= b.size() ? a : b, shorter = a.size() >= b.size() ? b : a;
  ShapeVector result(longer.begin(), longer.end());
  SymInt* size = result.end() - shorter.size();
  for (const SymInt& other : shorter) {
    if (surely_equal(*size, 1)) *size = other;
    TORCH_CHECK(surely_equal(other, 1) || equal(*size, other), op, ": ", a_name, " of shape ", a,
                " and ", b_name, " of shape ", b, " do not broadcast");
    ++size;
  }
  return result;
}

void check_broadcasts_to(const char* op, const char* name, const Tensor& tensor, Shape result) {
  const Shape own = tensor.sym_sizes();
  TORCH_CHECK(equal(broadcast(op, "the result", result, name, own), result), op, ": ", name,
              " of shape ", own, " must broadcast to the result's shape ", result);
}

Tensor expand_to(const Tensor& tensor, Shape shape) {
  if (!tensor.defined()) return tensor;
  const Shape own = tensor.sym_sizes();
  const bool same = std::equal(own.begin(), own.end(), shape.begin(), shape.end(), surely_equal);
  return same ? tensor : tensor.expand_symint(shape);
}

Axis::Axis(at::IntArrayRef shape, int64_t first, int64_t count)
    : outer(c10::multiply_integers(shape.slice(0, first))),
      length(c10::multiply_integers(shape.slice(first, count))),
      inner(c10::multiply_integers(shape.slice(first + count))) {}

void check_dense(const char* op, const char* name, const Tensor& tensor) {
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(), op,
              ": ", name, " must be a dense, unquantised tensor, but got ",
              tensor.is_nested()      ? "a nested one"
              : tensor.is_quantized() ? "a quantised one"
                                      : c10::str("one of layout ", tensor.layout()));
  TORCH_CHECK(tensor.is_cpu() || tensor.is_cuda() || tensor.is_meta(), op, ": ", name,
              " must be on the CPU or a CUDA device, but is on ", tensor.device());
}

void check_same_device(const char* op, const char* name, const Tensor& tensor,
                       const Tensor& input) {
  check_dense(op, name, tensor);
  TORCH_CHECK(tensor.device() == input.device(), op, ": ", name, " must be on ", input.device(),
              " with the data, but is on ", tensor.device());
}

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

// By address, since tensors made from one NumPy array or DLPack capsule have separate storages.
bool share_memory(const Tensor& a, const Tensor& b) {
  if (a.device() != b.device()) return false;
  const auto* a_begin = static_cast<const char*>(a.storage().data());
  const auto* b_begin = static_cast<const char*>(b.storage().data());
  return a_begin < b_begin + b.storage().nbytes() && b_begin < a_begin + a.storage().nbytes();
}

Layout layout_of(at::IntArrayRef sizes, at::IntArrayRef strides, at::IntArrayRef order) {
  Layout layout;
  for (int64_t k = sizes.size() - 1; k >= 0; --k) {
    const int64_t d = order.empty() ? k : order[k];
    layout.add_outer_dim(sizes[d], strides[d]);
  }
  return layout;
}

View view_of(const Tensor& tensor, at::IntArrayRef order) {
  if (!tensor.defined()) return {};
  return {const_cast<void*>(tensor.const_data_ptr()),
          layout_of(tensor.sizes(), tensor.strides(), order)};
}

at::DimVector memory_order(const Tensor& tensor) {
  if (tensor.is_contiguous()) return {};
  at::DimVector order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return tensor.stride(a) > tensor.stride(b); });
  return order;
}

Real real_of(ScalarType dtype) {
  if (dtype == at::kHalf) return Real::kHalf;
  if (dtype == at::kBFloat16) return Real::kBFloat16;
  TORCH_INTERNAL_ASSERT(dtype == at::kFloat || dtype == at::kDouble);
  return dtype == at::kFloat ? Real::kFloat : Real::kDouble;
}

void Widening::allow_for(const View& view) {
  if (!view.data) return;
  multiples_ |= reinterpret_cast<uintptr_t>(view.data) / element_size_;
  if (view.layout.strides[0] != 1) multiples_ = 1;
  multiples_ |= view.layout.sizes[0].value();
  for (int d = 1; d < view.layout.rank; ++d) multiples_ |= view.layout.strides[d];
}

int Widening::factor() const {
  const uint64_t all = multiples_ | inner_ | (16 / element_size_);
  return all & -all;
}

View Widening::operator()(View view) const {
  if (!view.data || factor() == 1) return view;
  view.layout.sizes[0] = Divider(view.layout.sizes[0].value() / factor());
  for (int d = 1; d < view.layout.rank; ++d) view.layout.strides[d] /= factor();
  return view;
}

}  // namespace torchmask
