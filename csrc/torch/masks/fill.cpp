// The primitive that puts one value at the trues of a mask.
#include "../support/autograd.h"
#include "../support/fill_value.h"
#include "../support/in_place.h"
#include "primitives.h"

namespace torchmask {

const decltype(fill) fill("_fill");

namespace {

// The kernel takes bytes only if it reads them in the order of their memory. Others are packed in
// that order first, since bits are cheaper to read in any other.
class ReadyMask {
 public:
  ReadyMask(const Tensor& mask, Shape mask_shape, at::IntArrayRef shape, at::IntArrayRef order)
      : held_(is_packed(mask) ? mask.contiguous() : mask),
        view_(mask_view(held_, is_packed(mask) ? OptionalShape(mask_shape) : std::nullopt, shape,
                        order)) {
    if (is_packed(mask) || view_.layout.is_flat()) return;
    const at::DimVector own_order = memory_order(mask.expand(shape));
    const Tensor in_order =
        own_order.empty() ? mask.expand(shape) : mask.expand(shape).permute(own_order);
    held_ = pack(in_order, std::nullopt, in_order.sym_sizes());
    at::DimVector strides(shape.size());
    for (int64_t k = shape.size() - 1, stride = 1; k >= 0; stride *= in_order.size(k--))
      strides[own_order.empty() ? k : own_order[k]] = stride;
    view_ = {{packed_view(held_, in_order.numel()).words(), layout_of(shape, strides, order)}};
  }

  const MaskView& view() const { return view_; }

 private:
  Tensor held_;
  MaskView view_;
};

void run_fill(const Tensor& input, const Tensor& mask, Shape mask_shape, const Scalar& number,
              const Tensor& value, bool invert, const Tensor& output) {
  if (output.is_meta() || output.numel() == 0) return;
  // Elements are independent, so iterate in the output's memory order.
  const at::DimVector order = memory_order(output);
  const ReadyMask ready(mask, mask_shape, output.sizes(), order);
  const job::Fill job{static_cast<int>(output.element_size()),
                      output.numel(),
                      ready.view(),
                      invert,
                      view_of(value).data,
                      constant_of(number, output.scalar_type()),
                      view_of(input, order),
                      view_of(output, order)};
  Backend(output.device()).run(&job);
}

Tensor fill_kernel(const Tensor& input, const Tensor& mask, Shape mask_shape, const Scalar& number,
                   const OptionalTensor& value, bool invert) {
  Tensor output = allocate(input.sym_sizes(), input.options());
  run_fill(input, mask, mask_shape, number, value.value_or(Tensor()), invert, output);
  return output;
}

template <class Forward>
Tensor with_derivatives(const Tensor& input, const Tensor& mask, Shape mask_shape,
                        const Tensor& value, bool invert, const Forward& forward) {
  return differentiable(
      "Fill", {input, value}, mask, forward,
      [&](const Tensors& t) { return fill(t[0], mask, mask_shape, 0, if_defined(t[1]), invert); },
      [=, shape = ShapeVector(mask_shape)](const Gradient& g) -> Tensors {
        const auto zeroed = [&](int input, bool where_false) {
          return g.wanted[input] ? fill(g.of_result(), g.saved[0], shape, 0, {}, where_false)
                                 : Tensor();
        };
        return {zeroed(0, invert), zeroed(1, !invert)};
      });
}

Tensor fill_autograd(const Tensor& input, const Tensor& mask, Shape mask_shape,
                     const Scalar& number, const OptionalTensor& value, bool invert) {
  return with_derivatives(input, mask, mask_shape, value.value_or(Tensor()), invert,
                          [&] { return fill(input, mask, mask_shape, number, value, invert); });
}

}  // namespace

void fill_in_place(const Tensor& target, const Tensor& mask, Shape mask_shape, const Scalar& number,
                   const Tensor& value) {
  with_derivatives(target, mask, mask_shape, value, false, [&] {
    mark_changed(target);
    run_fill(target, mask, mask_shape, number, value, false, target);
    return target;
  });
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_fill(Tensor input, Tensor mask, SymInt[] mask_shape, Scalar number, "
                   "Tensor? value, bool invert) -> Tensor",
                   fill_kernel, fill_autograd);
}

}  // namespace torchmask
