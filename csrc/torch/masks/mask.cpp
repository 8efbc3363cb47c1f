#include "mask.h"

namespace torchmask {

Mask::Mask(const char* op, const Tensor& tensor, OptionalShape packed_shape, c10::Device device)
    : tensor_(tensor), shape_(packed_shape.value_or(tensor.sym_sizes())), device_(device) {
  check_dense(op, "the mask", tensor);
  TM_CHECK(packed_shape || tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kByte,
           op, ": a mask must have dtype bool or uint8, but has ", tensor.scalar_type(),
           "; PackedMask(t) makes a mask of any dtype, with nonzero as true");
  TM_CHECK(tensor.device() == device || tensor.is_cpu(), op, ": the mask must be on the CPU or ",
           "with the data, which is on ", device, ", but it is on ", tensor.device());
}

int64_t Mask::place_on(const char* op, const Tensor& input, int64_t dim) const {
  const int64_t dims = shape_.size(), first = dim < 0 ? dim + input.dim() : dim;
  TM_CHECK_INDEX(first >= 0 && first <= input.dim(), op, ": dim ", dim,
                 " is out of range for an input of shape ", input.sym_sizes());
  TM_CHECK_INDEX(
      first + dims <= input.dim() && equal(shape(), input.sym_sizes().slice(first, dims)), op,
      ": the mask's shape ", shape(), " does not match the input's shape ", input.sym_sizes(),
      " from dim ", dim);
  return first;
}

void Mask::extend(int64_t dims) {
  shape_.append(dims, 1);
  for (; dims > 0 && !is_packed(tensor_); --dims) tensor_ = tensor_.unsqueeze(-1);
}

void Mask::collapse() {
  if (is_packed(tensor_)) return;
  for (size_t d = 0; d < shape_.size(); ++d) {
    if (surely_equal(tensor_.sym_stride(d), 0) && TORCH_GUARD_OR_FALSE(shape_[d].sym_gt(1))) {
      tensor_ = tensor_.narrow(d, 0, 1);
      shape_[d] = 1;
    }
  }
}

Shape Mask::strip_rows(Shape shape) {
  collapse();
  size_t dims = shape.size();
  for (; dims > 0 && (shape_.empty() || surely_equal(shape_.back(), 1)); --dims) {
    if (shape_.empty()) continue;
    shape_.pop_back();
    if (!is_packed(tensor_)) tensor_ = tensor_.squeeze(-1);
  }
  return shape.slice(0, dims);
}

bool Mask::is_packed_as(Shape shape) const {
  return is_packed(tensor_) && surely_equal(product(shape_), product(shape));
}

Tensor Mask::packed(Shape shape) const {
  const OptionalShape own = is_packed(tensor_) ? OptionalShape(shape_) : std::nullopt;
  const Tensor bits = is_packed_as(shape) ? tensor_ : pack(tensor_, own, shape);
  return bits.device() == device_ ? bits
                                  : bits.to(bits.options().device(device_), /*non_blocking=*/true);
}

Tensor Mask::on_device() const { return tensor_.device() == device_ ? tensor_ : packed(shape_); }

}  // namespace torchmask
