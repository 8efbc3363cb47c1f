#include "views.h"

#include <numeric>

namespace torchmask {

Layout layout_of(at::IntArrayRef sizes, at::IntArrayRef strides, at::IntArrayRef order) {
  Layout layout;
  for (int64_t k = sizes.size() - 1; k >= 0; --k) {
    const int64_t d = order.empty() ? k : order[k];
    TM_CHECK(layout.add_outer_dim(sizes[d], strides[d]), "torchmask: shape ", sizes,
             " with strides ", strides, " has more than ", Layout::kMaxDims,
             " dims that cannot be merged with their neighbours. ",
             std::count(strides.begin(), strides.end(), 0) > 1
                 ? "A mask, an operand or shared_dims is broadcast along dims that alternate "
                   "with others; merge some of them, or expand it to the whole shape and copy it"
                 : "Call .contiguous() on the tensor first");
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

Number number_of(ScalarType dtype) {
  const ScalarType real = c10::toRealValueType(dtype);
  const ScalarType all[] = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kInt, at::kLong};
  const auto found = std::find(std::begin(all), std::end(all), real);
  TORCH_INTERNAL_ASSERT(found != std::end(all));
  return Number(found - all);
}

void Widening::allow_for(const View& view) {
  if (!view.data) return;
  multiples_ |= reinterpret_cast<uintptr_t>(view.data) / element_size_;
  if (view.layout.strides[0] != 1) multiples_ = 1;
  multiples_ |= view.layout.sizes[0].value();
  for (int d = 1; d < view.layout.ndim; ++d) multiples_ |= view.layout.strides[d];
}

int Widening::factor() const {
  const uint64_t all = multiples_ | inner_ | (16 / element_size_);
  return all & -all;
}

View Widening::operator()(View view) const {
  if (!view.data || factor() == 1) return view;
  view.layout.sizes[0] = Divider(view.layout.sizes[0].value() / factor());
  for (int d = 1; d < view.layout.ndim; ++d) view.layout.strides[d] /= factor();
  return view;
}

}  // namespace torchmask
