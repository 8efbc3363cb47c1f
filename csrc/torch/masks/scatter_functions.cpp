// The functions that write at the trues of a mask: fill, scatter, put, decompress and unmask.
#include <ATen/ops/scalar_tensor.h>

#include "../support/autograd.h"
#include "../support/fill_value.h"
#include "../support/in_place.h"
#include "mask.h"

namespace torchmask {
namespace {

ShapeVector result_shape(const char* op, const Tensor& input, const Mask& mask, bool in_place) {
  check_dense(op, "input", input);
  ShapeVector shape = broadcast(op, "input", input.sym_sizes(), "the mask", mask.shape());
  TM_CHECK(!in_place || equal(shape, input.sym_sizes()), op, ": the mask's shape ", mask.shape(),
           " must broadcast to the input's shape ", input.sym_sizes());
  return shape;
}

// Where `input` is changed in place, it is also what is returned.

Tensor fill_with(const char* op, const Tensor& input, Mask mask, const FillValue& value,
                 bool in_place) {
  const ShapeVector shape = result_shape(op, input, mask, in_place);

  // A byte mask that is read once is fastest as it is. Any other is packed, which makes
  // it cheaper to read again and to save for backward. A transform may hide that the input needs a
  // gradient.
  mask.collapse();
  const bool read_once = surely_equal(product(mask.shape()), product(shape)) &&
                         !requires_grad({input, value.tensor}) && !is_transforming();
  Tensor fill_value = value.tensor,
         ready = read_once ? mask.on_device() : mask.packed(mask.shape());
  if (in_place && prepare_to_write(op, input, {&ready, &fill_value})) {
    fill_in_place(input, ready, mask.shape(), value.number, fill_value);
    return input;
  }
  const Tensor result = fill(expand_to(input, shape), ready, mask.shape(), value.number,
                             if_defined(value.tensor), false);
  return in_place ? input.copy_(result) : result;
}

template <bool kInPlace>
Tensor masked_fill(const Tensor& input, const Tensor& mask_tensor, OptionalShape packed_shape,
                   const Scalar& number, const OptionalTensor& tensor) {
  const char* op = kInPlace ? "masked_fill_" : "masked_fill";
  const Mask mask(op, mask_tensor, packed_shape, input.device());
  check_dense(op, "input", input);
  const FillValue value(op, "value", number, tensor, input);
  value.check_zero_dim(op, "value");
  return fill_with(op, input, mask, value, kInPlace);
}

Tensor merge_into(const char* op, const Tensor& input, Shape shape, Tensor values, Tensor packed,
                  int64_t dim, Shape mask_shape, CountRule rule, bool check, bool adds,
                  bool in_place) {
  if (in_place && prepare_to_write(op, input, {&values, &packed})) {
    merge_in_place(input, values, packed, dim, mask_shape, rule, check, adds);
    return input;
  }
  const Tensor result =
      merge(values, packed, expand_to(input, shape), 0, dim, mask_shape, rule, check, adds);
  return in_place ? input.copy_(result) : result;
}

// Here and below, `count` is a PackedMask's count, if the host knows it.
template <bool kInPlace>
Tensor masked_scatter(const Tensor& input, const Tensor& mask_tensor, OptionalShape packed_shape,
                      OptionalSize count, const Tensor& source, bool check) {
  const char* op = kInPlace ? "masked_scatter_" : "masked_scatter";
  Mask mask(op, mask_tensor, packed_shape, input.device());
  const ShapeVector shape = result_shape(op, input, mask, kInPlace);
  check_same_device(op, "source", source, input);
  TM_CHECK(source.scalar_type() == input.scalar_type(), op, ": source must have the input's dtype ",
           input.scalar_type(), ", but has ", source.scalar_type());

  const bool is_empty = surely_equal(product(shape), 0);
  const Shape rows = is_empty ? Shape(shape) : mask.strip_rows(shape);
  const SymInt inner = product(Shape(shape).slice(rows.size()));
  const SymInt given = source.sym_numel() / inner;
  const Tensor packed = mask.packed(rows);
  const bool known = count && !is_empty && has_real_data(source) && !count->is_symbolic();
  if (known) {
    const SymInt repeats = product(rows) / product(mask.shape());
    check_enough((*count * repeats).expect_int(), given.expect_int(), inner.expect_int());
  }
  const CountRule rule = known ? kKnownEnough : kEnough;

  Tensor values = source.dim() == 1 ? source : source.reshape_symint(source.sym_numel());
  if (rows.size() < shape.size()) {
    if (!surely_equal(given * inner, source.sym_numel()))
      values = values.narrow_symint(0, 0, given * inner);
    values = values.view_symint(replace_dims(shape, 0, rows.size(), given));
  }
  return merge_into(op, input, shape, values, packed, 0, rows, rule, check, false, kInPlace);
}

template <bool kInPlace>
Tensor masked_put(const Tensor& input, const Tensor& mask_tensor, OptionalShape packed_shape,
                  OptionalSize count, const Scalar& number, const OptionalTensor& tensor,
                  int64_t dim, bool accumulate, bool check) {
  const char* op = kInPlace ? "masked_put_" : "masked_put";
  check_dense(op, "input", input);
  Mask mask(op, mask_tensor, packed_shape, input.device());
  const int64_t dims = mask.shape().size(), first = mask.place_on(op, input, dim);
  const int64_t row_dims = input.dim() - first - dims;
  Tensor values;
  if (tensor && tensor->dim() > 0) {
    values = *tensor;
    check_same_device(op, "values", values, input);
    TM_CHECK(values.scalar_type() == input.scalar_type(), op,
             ": values must have the input's dtype ", input.scalar_type(), ", but has ",
             values.scalar_type());
  } else if (const FillValue value(op, "values", number, tensor, input); accumulate) {
    values =
        value.tensor.defined() ? value.tensor : at::scalar_tensor(value.number, input.options());
  } else {
    mask.extend(row_dims);
    return fill_with(op, input, mask, value, kInPlace);
  }

  // As in torch, extra leading dims of size 1 do not count.
  while (values.dim() > first + 1 + row_dims && surely_equal(values.sym_size(0), 1))
    values = values.squeeze(0);
  const SymInt given = values.dim() > row_dims ? values.sym_size(-1 - row_dims) : 1;
  check_broadcasts_to(op, "values", values, replace_dims(input.sym_sizes(), first, dims, given));
  const bool repeats = surely_equal(given, 1);
  const bool known = count && !repeats && has_real_data(values) && !count->is_symbolic();
  if (known) check_one_each(count->expect_int(), given.expect_int());
  values = expand_to(values, replace_dims(input.sym_sizes(), first, dims,
                                          repeats ? product(mask.shape()) : given));
  return merge_into(op, input, input.sym_sizes(), values, mask.packed(mask.shape()), first,
                    mask.shape(), repeats || known ? kKnownEnough : kOneEach, check, accumulate,
                    kInPlace);
}

int64_t slice_dim(const char* op, const Tensor& values, int64_t dim) {
  check_dense(op, "values", values);
  TM_CHECK_INDEX(dim >= -values.dim() && dim < values.dim(), op, ": values of shape ",
                 values.sym_sizes(), " have no dim ", dim);
  return dim < 0 ? dim + values.dim() : dim;
}

Tensor merge_over(const char* op, const char* name, const FillValue& background, TensorList values,
                  const Tensor& packed, int64_t dim, Shape mask_shape, CountRule rule, bool check) {
  Tensor base;
  if (background.tensor.defined()) {
    const ShapeVector shape = replace_dims(values[0].sym_sizes(), dim, 1, mask_shape);
    check_broadcasts_to(op, name, background.tensor, shape);
    base = expand_to(background.tensor, shape);
  }
  return merge(values, packed, if_defined(base), background.number, dim, mask_shape, rule, check,
               false);
}

Tensor decompress(const Tensor& values, const Tensor& mask_tensor, OptionalShape packed_shape,
                  int64_t dim, const Scalar& number, const OptionalTensor& tensor) {
  const char* op = "decompress";
  dim = slice_dim(op, values, dim);
  const Mask mask(op, mask_tensor, packed_shape, values.device());
  return merge_over(op, "fill_value", FillValue(op, "fill_value", number, tensor, values), values,
                    mask.packed(mask.shape()), dim, mask.shape(), kAnyCount, false);
}

// Python has checked that there are as many masks as values, and that all have `shape`.
Tensor unmask(TensorList mask_tensors, const c10::List<bool>& are_packed, Shape shape,
              TensorList values, int64_t dim, const std::optional<Scalar>& number,
              const OptionalTensor& tensor, bool check) {
  const char* op = "unmask";
  const Tensor& first = values[0];
  dim = slice_dim(op, first, dim);
  Tensors masks;
  for (size_t k = 0; k < values.size(); ++k) {
    const OptionalShape packed_shape = are_packed.get(k) ? OptionalShape(shape) : std::nullopt;
    masks.push_back(Mask(op, mask_tensors[k], packed_shape, first.device()).on_device());
    const Tensor& own = values[k];
    check_same_device(op, "each of values", own, first);
    TM_CHECK(own.scalar_type() == first.scalar_type(), op, ": values must share one dtype, but ",
             "values[0] has ", first.scalar_type(), " and values[", k, "] has ", own.scalar_type());
    TM_CHECK(own.dim() == first.dim() && equal(replace_dims(own.sym_sizes(), dim, 1, {}),
                                               replace_dims(first.sym_sizes(), dim, 1, {})),
             op, ": values may differ only along dim ", dim, ", but values[0] has shape ",
             first.sym_sizes(), " and values[", k, "] has ", own.sym_sizes());
  }
  return merge_over(op, "default", FillValue(op, "default", number.value_or(0), tensor, first),
                    values, pack_exclusive(masks, shape), dim, shape,
                    number ? kExact : kExactAndCovering, check);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_writers<masked_fill<false>, masked_fill<true>>(
      library, "masked_fill", "Tensor mask, SymInt[]? packed_shape, Scalar number, Tensor? tensor");
  define_writers<masked_scatter<false>, masked_scatter<true>>(
      library, "masked_scatter",
      "Tensor mask, SymInt[]? packed_shape, SymInt? count, Tensor source, bool check");
  define_writers<masked_put<false>, masked_put<true>>(
      library, "masked_put",
      "Tensor mask, SymInt[]? packed_shape, SymInt? count, Scalar number, Tensor? tensor, int dim, "
      "bool accumulate, bool check");
  define_function(library,
                  "decompress(Tensor values, Tensor mask, SymInt[]? packed_shape, int dim, "
                  "Scalar number, Tensor? tensor) -> Tensor",
                  decompress);
  define_function(
      library,
      "unmask(Tensor[] masks, bool[] are_packed, SymInt[] shape, Tensor[] values, int dim, "
      "Scalar? number, Tensor? tensor, bool check) -> Tensor",
      unmask);
}

}  // namespace torchmask
