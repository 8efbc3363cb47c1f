// An embedding is a gather of rows with a gradient of its own.
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_unique2.h>
#include <ATen/ops/ones.h>

#include "../support/autograd.h"
#include "primitives.h"

namespace torchmask {

const decltype(embed) embed("_embed");

namespace {

Tensor sum_by_row(const Tensor& grad, const Tensor& rows, Shape shape, int64_t mode,
                  bool take_mean) {
  const auto sum = [&](const Tensor& terms, Shape result, bool deterministic) {
    return scatter(terms, {rows, mode, {0}}, result, {}, {{}, deterministic}, {"embedding"});
  };
  if (!take_mean) return sum(grad, shape, /*deterministic=*/true);
  const Tensor ones = at::ones_symint(rows.sym_sizes(), grad.options().dtype(at::kDouble));
  const Tensor uses = sum(ones, shape[0], false).clamp_min(1);
  // torch promotes no float8 type.
  const ScalarType wide =
      grad.element_size() == 1 ? at::kFloat : c10::promoteTypes(grad.scalar_type(), at::kFloat);
  const Tensor sums = sum(grad.to(wide), shape, true);
  return sums.div(uses.to(wide).unsqueeze(1)).to(grad.scalar_type());
}

Tensor sparse_sum_by_row(const Tensor& grad, const Tensor& rows, Shape shape, bool take_mean) {
  auto [used, slots, counts] = at::_unique2(rows, /*sorted=*/true, /*return_inverse=*/true);
  if (used.numel() > 0 && used[0].item<int64_t>() == kNoRow) {
    used = used.slice(0, 1);
    slots = slots.sub(1);
  }
  const Tensor values = sum_by_row(grad, slots, {used.sym_numel(), shape[1]}, kResolved, take_mean);
  // When autograd adopts a sparse gradient as .grad, it forgets that it is coalesced. It copies
  // one whose indices are strided, and then remembers.
  const Tensor strided = used.view({1, -1, 1}).repeat({1, 1, 2}).select(2, 0);
  return at::_sparse_coo_tensor_unsafe_symint(strided, values, shape,
                                              values.options().layout(at::kSparse),
                                              /*is_coalesced=*/true);
}

Tensor embed_kernel(const Tensor& weight, const Tensor& index, int64_t mode, bool check, int64_t,
                    bool, bool) {
  return gather_real(weight, {index, mode, {0}}, {"embedding", check});
}

Tensor embed_autograd(const Tensor& weight, const Tensor& index, int64_t mode, bool check,
                      int64_t padding, bool scale_grad_by_freq, bool sparse) {
  return differentiable(
      "Embedding", weight, index,
      [&] { return embed(weight, index, mode, check, padding, scale_grad_by_freq, sparse); },
      [&](const Tensors& t) { return embed(t[0], index, mode, false, padding, false, false); },
      [=, shape = ShapeVector(weight.sym_sizes())](const Gradient& g) -> Tensors {
        if (padding == kNoRow && !sparse) {
          return {sum_by_row(g.of_result(), g.saved[0], shape, mode, scale_grad_by_freq)};
        }
        Tensor rows = resolve(g.saved[0], shape[0], mode, false, "embedding");
        if (padding != kNoRow) rows = rows.where(rows.ne(padding), kNoRow);
        return {sparse ? sparse_sum_by_row(g.of_result(), rows, shape, scale_grad_by_freq)
                       : sum_by_row(g.of_result(), rows, shape, kResolved, scale_grad_by_freq)};
      });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_embed(Tensor weight, Tensor index, int mode, bool check, int padding, "
                   "bool scale_grad_by_freq, bool sparse) -> Tensor",
                   embed_kernel, embed_autograd);
}

}  // namespace torchmask
