// The primitive that copies slices to the rows that ids name.
#include <ATen/ops/arange.h>

#include "../support/autograd.h"
#include "../support/in_place.h"
#include "grouping.h"

namespace torchmask {

const decltype(put_rows) put_rows("_put_rows");

namespace {

void put_into(const Tensor& output, int64_t dim, const Tensor& ids, const Tensor& values) {
  if (values.numel() == 0) return;
  const Backend backend(output.device());
  const Axis axis(output.sizes(), dim, 1);
  const Grouping grouping(backend, ids, {}, axis.length);
  const View source = view_of(values);
  Widening wide(output.element_size(), axis.inner);
  wide.allow_for(source);
  wide.allow_for(view_of(output));
  const job::CopyLast job{wide.element_size(), axis.outer,   wide.inner(),
                          grouping.segments,   wide(source), output.data_ptr()};
  backend.run(&job);
}

Tensor put_rows_kernel(const Tensor& base, int64_t dim, const Tensor& ids, const Tensor& values) {
  Tensor output = allocate(base.sym_sizes(), base.options());
  if (!output.is_meta()) put_into(output.copy_(base), dim, ids, values);
  return output;
}

// The ids, with kNoRow for each that a later one repeats.
Tensor winning_ids(const Tensor& ids, const SymInt& size) {
  const Tensor members = at::arange(ids.sym_numel(), ids.options());
  const Tensor winners = put_rows(expanded_zeros(size, ids.options()), 0, ids, members);
  return ids.where(
      gather(winners, ids, {}, 0, 1, {}, kResolved, 0, false, "index_copy").eq(members), kNoRow);
}

Tensor put_rows_autograd(const Tensor& base, int64_t dim, const Tensor& ids, const Tensor& values) {
  return differentiable(
      "PutRows", {base, values}, ids, [&] { return put_rows(base, dim, ids, values); },
      [&](const Tensors& t) { return put_rows(t[0], dim, ids, t[1]); },
      [dim](const Gradient& g) {
        const Tensor grad = g.of_result(), rows = g.saved[0];
        const ShapeVector shape = replace_dims(grad.sym_sizes(), dim, 1, rows.sym_numel());
        Tensors grads(2);
        if (g.wanted[0])
          grads[0] = put_rows(grad, dim, rows, expanded_zeros(shape, grad.options()));
        if (g.wanted[1]) {
          grads[1] = gather(grad, winning_ids(rows, grad.sym_size(dim)), {}, dim, 1, {}, kResolved,
                            0, false, "index_copy");
        }
        return grads;
      });
}

}  // namespace

void put_rows_in_place(const Tensor& target, int64_t dim, const Tensor& ids, const Tensor& values) {
  mark_changed(target);
  put_into(target, dim, ids, values);
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library, "_put_rows(Tensor base, int dim, Tensor ids, Tensor values) -> Tensor",
                   put_rows_kernel, put_rows_autograd);
}

}  // namespace torchmask
