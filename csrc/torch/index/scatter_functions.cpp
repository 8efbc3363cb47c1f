// The functions that write by an index, and gather, whose index is aligned as the scatters' is.
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scalar_tensor.h>

#include "../support/autograd.h"
#include "../support/fill_value.h"
#include "../support/in_place.h"
#include "primitives.h"

namespace torchmask {
namespace {

Tensor with_a_dim(const Tensor& tensor) { return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor; }

Address vector_address(const char* op, const Tensor& input, int64_t dim, const Tensor& index,
                       bool check) {
  const Lookup lookup(op, "index", index, input, input.sym_size(dim), IndexMode::kRaiseIfNegative,
                      check);
  return {lookup.index, lookup.mode, {dim}};
}

// For an index with the input's shape but for `dim`. The leading and trailing dims along which it
// is expanded leave it, and so become the outer dims and the rows.
Address aligned_address(const char* op, const Tensor& input, int64_t dim, Tensor index,
                        bool check) {
  const auto is_expanded = [&](int64_t d) {
    return surely_equal(index.sym_size(d), 1) ||
           (surely_equal(index.sym_stride(d), 0) &&
            TORCH_GUARD_OR_FALSE(index.sym_size(d).sym_gt(0)));
  };
  while (index.dim() > dim + 1 && is_expanded(-1)) index = index.select(-1, 0);
  int64_t first = 0;
  for (; first < dim && is_expanded(0); ++first) index = index.select(0, 0);
  Address address = vector_address(op, input, dim, index, check);
  address.span = {first, index.dim(), index.dim() > 1 ? OptionalDim(dim - first) : std::nullopt};
  return address;
}

// The corner of a tensor that has the index's shape, other than along `dim`.
Tensor corner(Tensor tensor, const Tensor& index, int64_t dim = -1) {
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (d != dim && !surely_equal(tensor.sym_size(d), index.sym_size(d)))
      tensor = tensor.narrow_symint(d, 0, index.sym_size(d));
  }
  return tensor;
}

void check_fits(const char* op, const Tensor& index, const char* name, const Tensor& tensor,
                int64_t dim = -1) {
  bool fits = index.dim() == tensor.dim();
  for (int64_t d = 0; fits && d < index.dim(); ++d) {
    fits = d == dim || index.sym_size(d).sym_le(tensor.sym_size(d)).expect_true(__FILE__, __LINE__);
  }
  TM_CHECK(fits, op, ": index of shape ", index.sym_sizes(), " must have as many dims as ", name,
           ", of shape ", tensor.sym_sizes(), ", and be no larger in any",
           dim < 0 ? "" : c10::str(" but dim ", dim));
}

// As in torch, an empty index may have any dims and dtype.
bool is_empty_index(const char* op, const Tensor& index) {
  check_dense(op, "index", index);
  return surely_equal(index.sym_numel(), 0);
}

Tensor gather_aligned(const Tensor& given, int64_t dim, const Tensor& given_index, bool check) {
  const char* op = "gather";
  check_dense(op, "input", given);
  dim = wrap_dim(op, given, dim);
  if (is_empty_index(op, given_index)) {
    const Tensor none = allocate(given_index.sym_sizes(), given.options().dtype(at::kLong));
    return gather(given, {none, kResolved, {0, given.dim()}}, {op});
  }
  const Tensor input = with_a_dim(given), index = with_a_dim(given_index);
  check_fits(op, index, "input", input, dim);
  const Address at = aligned_address(op, input, dim, index, check);
  const Tensor result = gather(corner(input, index, dim), at, {op, check});
  return given_index.dim() == 0 ? at::_unsafe_view(result, {}) : result;
}

// These two return `input` when they have changed that in place.

Tensor copy_rows(const char* op, const Tensor& input, const Address& at, Tensor source, bool check,
                 bool in_place) {
  const int64_t dim = at.span.dim;
  const SymInt size = input.sym_size(dim);
  Tensor ids = last_ids(at.index, size, at.mode, id_dtype(at.index.sym_numel(), size), check, op);
  if (in_place && prepare_to_write(op, input, {&source, &ids})) {
    put_rows_in_place(input, dim, ids, source);
    return input;
  }
  const Tensor result = put_rows(input, dim, ids, source);
  return in_place ? input.copy_(result) : result;
}

Tensor reduce_rows(const char* op, const Tensor& input, Address at, Tensor source, Combination how,
                   bool check, bool in_place) {
  const bool is_plain_sum = how.reduction == Reduction::kSum && how.includes_base;
  if (in_place && prepare_to_write(op, input, {&source, &at.index}) &&
      (is_plain_sum || !requires_grad({input, source}))) {
    scatter_in_place(input, source, at, {how}, {op, check});
    return input;
  }
  // The derivative of a maximum needs the input as it was.
  const bool is_saved = in_place && !is_sum(how.reduction) && how.includes_base;
  const Tensor result =
      scatter(source, at, input.sym_sizes(), is_saved ? input.clone() : input, {how}, {op, check});
  return in_place ? input.copy_(result) : free_to_change(result, how.reduction);
}

void check_source(const char* op, const char* name, const Tensor& source, const Tensor& input) {
  check_dense(op, "input", input);
  check_same_device(op, name, source, input);
  TM_CHECK(source.scalar_type() == input.scalar_type(), op, ": ", name,
           " must have the input's dtype ", input.scalar_type(), ", but has ",
           source.scalar_type());
}

Tensor shaped_like(const Tensor& result, const Tensor& input) {
  return input.dim() == 0 ? at::_unsafe_view(result, {}) : result;
}

Tensor write_slices(const char* op, const Tensor& given, int64_t dim, const Tensor& index,
                    const Tensor& given_source, bool adds, bool check, bool in_place) {
  dim = wrap_dim(op, given, dim);
  check_dense(op, "index", index);
  TM_CHECK_INDEX(index.dim() <= 1, op, ": index must be a vector, but has shape ",
                 index.sym_sizes());
  const Tensor input = with_a_dim(given), source = with_a_dim(given_source);
  const ShapeVector shape = replace_dims(input.sym_sizes(), dim, 1, index.sym_numel());
  TM_CHECK_INDEX(source.dim() == input.dim() && equal(source.sym_size(dim), shape[dim]), op,
                 ": source must have the input's dims, and a slice along dim ", dim,
                 " for each of ", index.sym_numel(), " indices, but has shape ",
                 given_source.sym_sizes());
  TM_CHECK(equal(source.sym_sizes(), shape), op, ": source must have shape ", Shape(shape),
           ", but has ", given_source.sym_sizes());
  const Address at = vector_address(op, input, dim, with_a_dim(index), check);
  const Tensor result = adds ? reduce_rows(op, input, at, source, {}, check, in_place)
                             : copy_rows(op, input, at, source, check, in_place);
  return in_place ? given : shaped_like(result, given);
}

// As in torch, alpha must fit the dtype, and integers cut it.
Tensor scaled(const char* op, const Tensor& source, const Scalar& alpha) {
  FillValue(op, "alpha", alpha, {}, source);
  const ScalarType dtype = source.scalar_type(), wide = reduced_as(dtype);
  const ScalarType factor = at::isReducedFloatingType(wide) ? at::kFloat
                            : dtype == at::kBool            ? dtype
                                                            : wide;
  return source.to(wide).mul(at::scalar_tensor(alpha, factor)).to(dtype);
}

template <bool kInPlace>
Tensor index_add(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& source,
                 const Scalar& alpha, bool check) {
  const char* op = kInPlace ? "index_add_" : "index_add";
  check_source(op, "source", source, input);
  const bool scales = alpha.isSymbolic() || !alpha.equal(1);
  return write_slices(op, input, dim, index, scales ? scaled(op, source, alpha) : source,
                      /*adds=*/true, check, kInPlace);
}

template <bool kInPlace>
Tensor index_copy(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& source,
                  bool check) {
  const char* op = kInPlace ? "index_copy_" : "index_copy";
  check_source(op, "source", source, input);
  return write_slices(op, input, dim, index, source, /*adds=*/false, check, kInPlace);
}

// embedding's max_norm, which scales down each named row whose norm exceeds the limit.
void limit_norms(const Tensor& table, const Tensor& named, double limit, double order) {
  const char* op = "embedding";
  if (surely_equal(named.sym_numel(), 0) || surely_equal(table.sym_numel(), 0)) return;
  TM_CHECK(table.is_complex() || (table.is_floating_point() && table.element_size() > 1), op,
           ": max_norm needs a floating-point weight of 16 bits or more, but it has dtype ",
           table.scalar_type());
  Tensor ids = named.flatten();
  if (TORCH_STATICALLY_KNOWN_TRUE(
          ids.sym_numel().sym_gt(table.sym_size(0))))  // Read each just once.
    ids = put_rows(ids.new_full_symint(table.sym_size(0), kNoRow), 0, ids, ids);
  const Tensor rows = gather(table, {ids, kResolved, {0}}, {op});
  const Tensor norms = at::linalg_vector_norm(rows, order, 1, /*keepdim=*/false,
                                              c10::promoteTypes(rows.scalar_type(), at::kFloat));
  rows.mul_(norms.add(1e-7).reciprocal_().mul_(limit).unsqueeze(1));
  copy_rows(op, table, {ids.where(norms.gt(limit), kNoRow), kResolved, {0}}, rows, false, true);
}

Tensor scatter_aligned(const char* op, const Tensor& given, int64_t dim, const Tensor& given_index,
                       const Tensor& given_source, std::string_view name, bool includes_input,
                       bool check, bool in_place) {
  check_source(op, "src", given_source, given);
  dim = wrap_dim(op, given, dim);
  const Combination how{reduction_named(op, name, given.scalar_type()), includes_input};
  const Tensor input = with_a_dim(given);
  Tensor index = with_a_dim(given_index), source = with_a_dim(given_source);
  if (is_empty_index(
          op, given_index)) {  // The result still depends on `source`, with a gradient of zeros.
    const ShapeVector shape = replace_dims(input.sym_sizes(), dim, 1, SymInt(0));
    index = allocate(shape, input.options().dtype(at::kLong));
    source = source.flatten().narrow(0, 0, 0).view_symint(shape);
  }
  check_fits(op, index, "input", input, dim);
  check_fits(op, index, "src", source);
  const Address at = aligned_address(op, input, dim, index, check);
  const Tensor region = corner(input, index, dim);
  if (in_place || region.is_same(input)) {
    const Tensor result = reduce_rows(op, region, at, corner(source, index), how, check, in_place);
    return in_place ? given : shaped_like(result, given);
  }
  // One dim at a time, the region's result takes its place in a larger corner.
  Tensor result = reduce_rows(op, region, at, corner(source, index), how, check, false);
  for (int64_t d = 0; d < input.dim(); ++d) {
    if (surely_equal(result.sym_size(d), input.sym_size(d))) continue;
    const Tensor rest = corner(input, result, d).slice_symint(d, result.sym_size(d));
    result = at::cat({result, rest}, d);
  }
  return result.contiguous();
}

template <bool kInPlace>
Tensor scatter_add(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& source,
                   bool check) {
  return scatter_aligned(kInPlace ? "scatter_add_" : "scatter_add", input, dim, index, source,
                         "sum", true, check, kInPlace);
}

template <bool kInPlace>
Tensor scatter_reduce(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& source,
                      std::string_view reduction, bool include_self, bool check) {
  return scatter_aligned(kInPlace ? "scatter_reduce_" : "scatter_reduce", input, dim, index, source,
                         reduction, include_self, check, kInPlace);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_function(library, "gather(Tensor input, int dim, Tensor index, bool check) -> Tensor",
                  gather_aligned);
  define_function(library,
                  "limit_norms_(Tensor(a!) table, Tensor ids, float limit, float order) -> ()",
                  limit_norms);
  define_writers<index_add<false>, index_add<true>>(
      library, "index_add", "int dim, Tensor index, Tensor source, Scalar alpha, bool check");
  define_writers<index_copy<false>, index_copy<true>>(
      library, "index_copy", "int dim, Tensor index, Tensor source, bool check");
  define_writers<scatter_add<false>, scatter_add<true>>(
      library, "scatter_add", "int dim, Tensor index, Tensor src, bool check");
  define_writers<scatter_reduce<false>, scatter_reduce<true>>(
      library, "scatter_reduce",
      "int dim, Tensor index, Tensor src, str reduce, bool include_self, bool check");
}

}  // namespace torchmask
