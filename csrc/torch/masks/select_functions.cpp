// The functions that read the trues of a mask: nonzero, compress and masked_select.
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/arange.h>

#include "../support/autograd.h"
#include "../support/fill_value.h"
#include "../support/indices.h"
#include "mask.h"

namespace torchmask {
namespace {

Tensor pack_mask(const Tensor& tensor) {
  check_dense("PackedMask", "the tensor", tensor);
  return pack(tensor, std::nullopt, tensor.sym_sizes());
}

Tensor unpack_mask(const Tensor& packed, Shape shape) {
  return fill(expanded_zeros(shape, packed.options().dtype(at::kBool)), packed, shape, true, {},
              false);
}

Tensor count_before_positions(const Tensor& packed, SymInt numel, const Tensor& positions) {
  return count_before(packed, numel,
                      prepare_index("count_before", "positions", positions, packed, false));
}

// The `size` argument that makes a primitive return every true element. Here and below, `count` is
// a PackedMask's count if the host knows it. Otherwise a tracer gets a symbol. In eager mode the
// size is left out and the primitive syncs, so that dispatch and autograd are over before the GPU
// falls idle.
OptionalSize size_of_all(const Tensor& input, const Tensor& packed, const OptionalSize& count) {
  if (count) return count;
  if (has_real_data(packed)) return has_real_data(input) ? OptionalSize() : wait_for_count(packed);
  const SymInt symbol = packed.select(0, 0).item().toSymInt();
  TM_SYM_CHECK(symbol.sym_ge(0), "torchmask: a count is negative");
  return symbol;
}

Tensor nonzero(const Tensor& input, OptionalShape packed_shape, OptionalSize count,
               OptionalSize size, int64_t fill_value) {
  const char* op = size ? "nonzero_static" : "nonzero";
  check_dense(op, "input", input);
  if (size) check_sizes(op, "size", *size);
  const Shape shape = packed_shape.value_or(input.sym_sizes());
  const Tensor packed = packed_shape ? input : pack(input, std::nullopt, shape);
  // torch's nonzero_static is row-major on the CPU alone.
  if (size) return positions(packed, shape, *size, fill_value, input.is_cpu());
  return positions(packed, shape, size_of_all(input, packed, count), std::nullopt, false);
}

Tensor compress_packed(const char* op, const Tensor& input, const Tensor& packed, int64_t dim,
                       int64_t dims, const OptionalSize& count, const OptionalSize& size,
                       const Scalar& number, const OptionalTensor& tensor) {
  if (!size)
    return compress(input, packed, dim, dims, size_of_all(input, packed, count), std::nullopt);
  const FillValue value(op, "fill_value", number, tensor, input);
  value.check_zero_dim(op, "fill_value");
  const Tensor result = compress(input, packed, dim, dims, *size, value.number);
  if (!value.tensor.defined()) return result;
  ShapeVector shape(result.dim() - dim, 1);
  shape[0] = *size;
  const Tensor padding = at::arange(*size, packed.options()).ge(packed.select(0, 0));
  return fill(result, pack(padding, std::nullopt, *size), shape, 0, value.tensor, false);
}

Tensor compress_slices(const Tensor& input, const Tensor& mask_tensor, OptionalShape packed_shape,
                       OptionalSize count, int64_t dim, OptionalSize size, const Scalar& number,
                       const OptionalTensor& tensor) {
  const char* op = "compress";
  check_dense(op, "input", input);
  if (size) check_sizes(op, "size", *size);
  const Mask mask(op, mask_tensor, packed_shape, input.device());
  const int64_t dims = mask.shape().size(), first = mask.place_on(op, input, dim);
  return compress_packed(op, input, mask.packed(mask.shape()), first, dims, count, size, number,
                         tensor);
}

// Cuts the rows, which are the dims from `first` on, to little more than their first `size`
// elements.
Tensor shorten_rows(Tensor input, int64_t first, const SymInt& size) {
  for (int64_t d = first; d < input.dim(); ++d) {
    const SymInt slice = product(input.sym_sizes().slice(d + 1));
    const SymInt needed = ((size + slice - 1) / slice).max(1);
    if (TORCH_GUARD_OR_FALSE(needed.sym_lt(input.sym_size(d))))
      input = input.narrow_symint(d, 0, needed);
    if (!surely_equal(needed, 1)) break;
  }
  return input;
}

Tensor masked_select(const Tensor& input, const Tensor& mask_tensor, OptionalShape packed_shape,
                     OptionalSize count, OptionalSize size, const Scalar& number,
                     const OptionalTensor& tensor) {
  const char* op = "masked_select";
  check_dense(op, "input", input);
  if (size) check_sizes(op, "size", *size);
  Mask mask(op, mask_tensor, packed_shape, input.device());
  const ShapeVector shape = broadcast(op, "input", input.sym_sizes(), "the mask", mask.shape());
  const bool is_empty = surely_equal(product(shape), 0);
  const Shape rows = is_empty ? Shape(shape) : mask.strip_rows(shape);
  const Tensor packed = mask.packed(rows);
  if (count && !mask.is_packed_as(rows)) {  // Broadcasting repeats every true equally often.
    count = is_empty ? SymInt(0) : *count * (product(rows) / product(mask.shape()));
  }

  Tensor source = expand_to(input, shape);
  if (size) source = shorten_rows(source, rows.size(), *size);
  const SymInt inner = product(source.sym_sizes().slice(rows.size()));
  const OptionalSize row_count = size ? OptionalSize((*size + inner - 1) / inner) : std::nullopt;
  const Tensor selected =
      compress_packed(op, source, packed, 0, rows.size(), count, row_count, number, tensor);
  if (selected.dim() == 1) return selected;
  const Tensor flat = size ? selected.flatten().narrow_symint(0, 0, *size) : selected.flatten();
  return at::_unsafe_view_symint(flat, flat.sym_sizes());  // To autograd, a tensor of its own.
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_function(library, "pack(Tensor tensor) -> Tensor", pack_mask);
  define_function(library, "unpack(Tensor packed, SymInt[] shape) -> Tensor", unpack_mask);
  define_function(library, "count_before(Tensor packed, SymInt numel, Tensor positions) -> Tensor",
                  count_before_positions);
  define_function(library,
                  "nonzero(Tensor input, SymInt[]? packed_shape=None, SymInt? count=None, "
                  "SymInt? size=None, int fill_value=-1) -> Tensor",
                  nonzero);
  define_function(
      library,
      "compress(Tensor input, Tensor mask, SymInt[]? packed_shape, SymInt? count, int dim, "
      "SymInt? size, Scalar number, Tensor? tensor) -> Tensor",
      compress_slices);
  define_function(library,
                  "masked_select(Tensor input, Tensor mask, SymInt[]? packed_shape, SymInt? count, "
                  "SymInt? size, Scalar number, Tensor? tensor) -> Tensor",
                  masked_select);
}

}  // namespace torchmask
