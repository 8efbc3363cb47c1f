// The primitives that copy slices to the rows that an index names.
#include "../support/autograd.h"
#include "../support/in_place.h"
#include "pairs.h"

namespace torchmask {

const decltype(last_ids) last_ids("_last_ids");
const decltype(put_rows) put_rows("_put_rows");

namespace {

Tensor last_ids_kernel(const Tensor& index, SymInt length, int64_t mode, ScalarType dtype,
                       bool check, std::string_view op) {
  Tensor output = allocate(index.sym_numel(), index.options().dtype(dtype));
  if (output.is_meta() || output.numel() == 0) return output;
  const Backend backend(index.device());
  const int64_t size = length.expect_int();
  const CheckedIndices checked(backend, index, size, {}, IndexMode(mode), check);
  const Tensor ids = checked.to_ids(dtype);
  checked.raise_if_bad(op, [&] {
    // The sort is stable, so the last member with each id is the last of a run of equal keys.
    const int64_t n = ids.numel();
    const Tensor sort = allocate(SymInt(2 * n), ids.options()), keys = sort.slice(0, n);
    sort_into(backend, ids, size, sort, /*offsets=*/0);
    keys.slice(0, 0, -1).masked_fill_(keys.slice(0, 0, -1).eq(keys.slice(0, 1)), kNoRow);
    put_pairs(backend, output, {0}, resolved_indices(sort.slice(0, 0, n), n), keys);
  });
  return output;
}

void put_into(const Tensor& output, int64_t dim, const Tensor& given_ids, const Tensor& values) {
  const Tensor ids = given_ids.contiguous();
  put_pairs(Backend(output.device()), output, {dim}, resolved_indices(ids, output.size(dim)),
            values);
}

Tensor put_rows_kernel(const Tensor& base, int64_t dim, const Tensor& ids, const Tensor& values) {
  Tensor output = allocate(base.sym_sizes(), base.options());
  if (!output.is_meta()) put_into(output.copy_(base), dim, ids, values);
  return output;
}

template <class Forward>
Tensor with_put_derivatives(const Tensor& base, int64_t dim, const Tensor& ids,
                            const Tensor& values, const Forward& forward) {
  return differentiable(
      "PutRows", {base, values}, ids, forward,
      [&](const Tensors& t) { return put_rows(t[0], dim, ids, t[1]); },
      [dim](const Gradient& g) -> Tensors {
        const Tensor grad = g.of_result(), rows = g.saved[0];
        const ShapeVector shape = replace_dims(grad.sym_sizes(), dim, 1, rows.sym_numel());
        return {g.wanted[0] ? put_rows(grad, dim, rows, expanded_zeros(shape, grad.options()))
                            : Tensor(),
                g.wanted[1] ? gather(grad, {rows, kResolved, {dim}}, {"index_copy"}) : Tensor()};
      });
}

Tensor put_rows_autograd(const Tensor& base, int64_t dim, const Tensor& ids, const Tensor& values) {
  return with_put_derivatives(base, dim, ids, values,
                              [&] { return put_rows(base, dim, ids, values); });
}

}  // namespace

void put_rows_in_place(const Tensor& target, int64_t dim, const Tensor& ids, const Tensor& values) {
  with_put_derivatives(target, dim, ids, values, [&] {
    mark_changed(target);
    put_into(target, dim, ids, values);
    return target;
  });
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_last_ids(Tensor index, SymInt length, int mode, ScalarType dtype, bool check, "
                   "str op) -> Tensor",
                   last_ids_kernel);
  define_primitive(library, "_put_rows(Tensor base, int dim, Tensor ids, Tensor values) -> Tensor",
                   put_rows_kernel, put_rows_autograd);
}

}  // namespace torchmask
