#pragma once

#include <c10/util/strides.h>

#include "../index/primitives.h"
#include "mask_adapters.h"

namespace torchmask::routes {

inline bool is_index_for(const Tensor& index, const Tensor& self, bool may_be_int32 = true) {
  return (index.scalar_type() == at::kLong || (may_be_int32 && index.scalar_type() == at::kInt)) &&
         index.device() == self.device();
}

inline bool has_dim(const Tensor& self, int64_t dim) {
  return dim >= -self.dim() && dim < self.dim();
}

// The elements of a row: those of the dims after `dim`.
inline int64_t row_of(const Tensor& self, int64_t dim) {
  return Axis(self.sizes(), dim < 0 ? dim + self.dim() : dim, 1).inner;
}

// For an index that names whole slices along `dim`.
inline bool slices_pay(const Thresholds& thresholds, const Tensor& self, int64_t dim,
                       const Tensor& index) {
  return has_dim(self, dim) && self.numel() > 0 &&
         pays(thresholds, self, self.numel() / self.size(dim) * index.numel(), row_of(self, dim));
}

// For an index as in gather, whose rows are the trailing dims along which it is expanded.
inline bool aligned_pays(const Thresholds& thresholds, const Tensor& self, int64_t dim,
                         const Tensor& index) {
  if (!has_dim(self, dim) || index.dim() != self.dim() || !is_index_for(index, self)) return false;
  int64_t row = 1;
  for (int64_t d = index.dim() - 1; d > (dim < 0 ? dim + self.dim() : dim); --d) {
    if ((index.size(d) > 1 && index.stride(d) != 0) || index.size(d) != self.size(d)) break;
    row *= index.size(d);
  }
  return pays(thresholds, self, index.numel(), row);
}

// The kernels reduce other dtypes only through a copy.
inline bool can_reduce(const Tensor& source) {
  return reduced_as(source.scalar_type()) == source.scalar_type() && suits_kernels(source);
}

// torch rounds most 16-bit sums at each step, so that a count of ones stops at 256 or 2048. A
// program that divides one such sum by another is right only if both stop alike. So all stay with
// torch.
inline bool sums_like_torch(const Tensor& terms) {
  return !at::isReducedFloatingType(terms.scalar_type());
}

// Its embeddings on a GPU are the exception: they sum in float32.
inline bool embeds_like_torch(const Tensor& terms) {
  return terms.is_cuda() || sums_like_torch(terms);
}

inline bool can_sum(const Tensor& source) { return can_reduce(source) && sums_like_torch(source); }

// A gather that needs a gradient is judged by that, which is a sum. If it is left to torch here, it
// gets a second chance below autograd.
inline const Thresholds& for_reading(const Tensor& self, const Thresholds& without_gradient) {
  return requires_grad(self) ? kSum : without_gradient;
}

inline bool can_differentiate(const Tensor& self) {
  return !requires_grad(self) || sums_like_torch(self);
}

inline OptionalTensor take(const Tensor& self, const Tensor& index) {
  if (!is_index_for(index, self, false) || !can_differentiate(self) ||
      !pays(for_reading(self, kGather), self, index.numel()))
    return {};
  return call("take", self, index, false);
}

inline OptionalTensor index_select(const Tensor& self, int64_t dim, const Tensor& index) {
  if (!is_index_for(index, self) || index.dim() > 1 || !can_differentiate(self) ||
      !slices_pay(for_reading(self, kGather), self, dim, index))
    return {};
  return call("index_select", self, dim, index, false);
}

inline OptionalTensor gather(const Tensor& self, int64_t dim, const Tensor& index,
                             bool sparse_grad) {
  if (sparse_grad || !can_differentiate(self) ||
      !aligned_pays(for_reading(self, kAlignedGather), self, dim, index))
    return {};
  return call("gather", self, dim, index, false);
}

template <bool kInPlace>
OptionalTensor index_add(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                         const Scalar& alpha) {
  if (!is_index_for(index, self) || !slices_pay(kSum, self, dim, index) || !can_sum(source) ||
      source.dim() != self.dim() || !(self.is_floating_point() || alpha.equal(1)) ||
      (kInPlace && !can_change(self, index, source))) {
    return {};
  }
  return write(kInPlace, "index_add", self, dim, index, source, alpha, false);
}

template <bool kInPlace>
OptionalTensor scatter_add(const Tensor& self, int64_t dim, const Tensor& index,
                           const Tensor& source) {
  if (!aligned_pays(kSum, self, dim, index) || !can_sum(source) ||
      (kInPlace && !can_change(self, index, source))) {
    return {};
  }
  return write(kInPlace, "scatter_add", self, dim, index, source, false);
}

template <bool kInPlace>
OptionalTensor scatter_reduce(const Tensor& self, int64_t dim, const Tensor& index,
                              const Tensor& source, std::string_view name, bool include_self) {
  // torch's mean of integers wraps around in their own type before it divides.
  if (name == "prod" || self.is_complex() || (name == "mean" && !self.is_floating_point()) ||
      !aligned_pays(kReduce, self, dim, index) ||
      !(name == "amax" || name == "amin" ? can_reduce(source) : can_sum(source)) ||
      (kInPlace && !can_change(self, index, source))) {
    return {};
  }
  return write(kInPlace, "scatter_reduce", self, dim, index, source, name, include_self, false);
}

// For the sums that torch makes deterministic on a GPU, unasked.
constexpr Scattering kAsTorchSums{{}, /*deterministic=*/true};

// The one tensor in `x[:, ..., index]`, if there is just one, and the dims that it covers.
struct SoleIndex {
  SoleIndex(const Tensor& self, const Indexing& indices) {
    for (size_t k = 0; k < indices.size(); ++k) {
      const OptionalTensor entry = indices.get(k);
      if (!entry || !entry->defined()) continue;
      if (tensor.defined()) return;
      tensor = *entry, dim = k;
    }
    if (!tensor.defined() || tensor.dim() == 0) return;
    is_mask = is_mask_for(tensor, self);
    dims = is_mask ? tensor.dim() : 1;
    found =
        (is_mask || is_index_for(tensor, self)) && int64_t(indices.size()) - 1 + dims <= self.dim();
  }

  // torch orders the dims of its result by the strides of `self` and of the index.
  bool gives_contiguous(const Tensor& self) const {
    int64_t inner_stride = 0, inner_size = 1;
    for (int64_t d = self.dim() - 1; d >= 0; --d) {
      if (d >= dim && d < dim + dims) continue;
      if (self.stride(d) < inner_stride + (inner_size > 1) || self.stride(d) == 0) return false;
      inner_stride = self.stride(d), inner_size = self.size(d);
    }
    return is_mask || tensor.dim() == 1 ||
           tensor.strides() == at::IntArrayRef(c10::contiguous_strides(tensor.sizes()));
  }

  Tensor tensor;
  int64_t dim = 0, dims = 0;
  bool is_mask = false, found = false;
};

inline OptionalTensor index(const Tensor& self, const Indexing& indices) {
  const SoleIndex by(self, indices);
  // torch's gradient of x[ids] is deterministic, and take's is not. So torch's stays, and the
  // index_put_ that it calls is routed.
  if (!by.found ||
      !(by.is_mask ? mask_pays(kCountingMask, self, by.tensor)
                   : !requires_grad(self) && slices_pay(kGather, self, by.dim, by.tensor)) ||
      !by.gives_contiguous(self)) {
    return {};
  }
  return by.is_mask ? call("compress", self, by.tensor, kNone, kNone, by.dim, kNone, 0, kNone)
                    : call("take", self, by.tensor, false, by.dim);
}

inline OptionalTensor put_by_mask(const Tensor& self, const SoleIndex& by, const Tensor& values,
                                  bool accumulate) {
  const bool is_fill = values.numel() == 1 && !accumulate;
  if (!mask_pays(is_fill ? kFill : for_writing_by(by.tensor, self), self, by.tensor) ||
      values.dim() > self.dim() - by.dims + 1 || (accumulate && !can_reduce(values))) {
    return {};
  }
  return write(true, "masked_put", self, by.tensor, kNone, kNone, 0,
               is_fill ? values.reshape({}) : values, by.dim, accumulate, true);
}

// A plain copy by index gains too little to be routed.
inline OptionalTensor put_by_index(const Tensor& self, const SoleIndex& by, const Tensor& values,
                                   bool accumulate) {
  if (!accumulate || !slices_pay(kSortedSum, self, by.dim, by.tensor) || !can_sum(values))
    return {};
  const Shape shape = self.sym_sizes();
  const ShapeVector slices = replace_dims(shape, by.dim, 1, by.tensor.sym_sizes());
  check_broadcasts_to("index_put_", "values", values, slices);
  const Tensor source = convert(values, self.options())
                            .expand_symint(slices)
                            .reshape_symint(replace_dims(shape, by.dim, 1, by.tensor.sym_numel()));
  constexpr auto kFromEitherEnd = static_cast<int64_t>(IndexMode::kRaise);
  const at::AutoDispatchBelowADInplaceOrView below;
  scatter_in_place(writable(self), source, {by.tensor, kFromEitherEnd, {by.dim}}, kAsTorchSums,
                   {"index_put_"});
  return self;
}

inline OptionalTensor index_put(const Tensor& self, const Indexing& indices, const Tensor& values,
                                bool accumulate, bool /*unsafe*/) {
  const SoleIndex by(self, indices);
  if (!by.found || values.scalar_type() != self.scalar_type() ||
      (values.device() != self.device() && !(values.is_cpu() && values.dim() == 0)) ||
      !can_change(self, by.tensor, values)) {
    return {};
  }
  return (by.is_mask ? put_by_mask : put_by_index)(self, by, values, accumulate);
}

inline OptionalTensor embedding(const Tensor& weight, const Tensor& ids, SymInt padding,
                                bool scale_grad_by_freq, bool sparse) {
  // torch's sparse gradient is not coalesced, and on the CPU it scales by other counts.
  if (sparse || scale_grad_by_freq || weight.dim() != 2 || !is_index_for(ids, weight) ||
      (requires_grad(weight) && !embeds_like_torch(weight)) ||
      !slices_pay(kGather, weight, 0, ids)) {
    return {};
  }
  return embed(weight, ids, static_cast<int64_t>(IndexMode::kRaiseIfNegative), false,
               greater(kNoRow, padding.expect_int()), false, false);
}

inline Tensor ids_without(const Tensor& index, const SymInt& size, int64_t padding) {
  const Tensor ids =
      to_ids(index, size, {}, kResolved, id_dtype(index.sym_numel(), size), false, "embedding");
  return padding < 0 ? ids : ids.where(ids.ne(padding), kNoRow);
}

inline OptionalTensor embedding_gradient(const Tensor& grad, const Tensor& index, SymInt size,
                                         SymInt padding, bool scale_grad_by_freq) {
  if (scale_grad_by_freq || !grad.is_floating_point() || !embeds_like_torch(grad) ||
      !is_index_for(index, grad) || grad.dim() == 0 ||
      grad.numel() != index.numel() * grad.size(-1) ||
      !pays(kSortedSum, grad, grad.numel(), grad.size(-1))) {
    return {};
  }
  return scatter(grad, {ids_without(index, size, padding.expect_int()), kResolved, {0}},
                 {size, grad.sym_size(-1)}, {}, kAsTorchSums, {"embedding"});
}

enum BagMode : int64_t { kSumOfBag, kMeanOfBag };

inline bool can_bag(const Tensor& rows, const Tensor& index, int64_t mode,
                    const OptionalTensor& weights) {
  return (mode == kSumOfBag || mode == kMeanOfBag) && rows.is_floating_point() &&
         embeds_like_torch(rows) && rows.dim() == 2 && index.dim() == 1 &&
         is_index_for(index, rows) &&
         (!weights || !weights->defined() ||
          (mode == kSumOfBag && weights->sizes() == index.sizes() &&
           weights->options().type_equal(rows.options())));
}

inline OptionalTensor bag_gradient(const Tensor& grad, const Tensor& index, const Tensor& bag_of_id,
                                   const Tensor& bag_sizes, const Tensor& /*places_of_maxima*/,
                                   SymInt size, bool scale_grad_by_freq, int64_t mode,
                                   const OptionalTensor& weights, int64_t padding) {
  if (scale_grad_by_freq || !can_bag(grad, index, mode, weights) ||
      bag_of_id.sizes() != index.sizes() || !slices_pay(kSortedSum, grad, 0, index)) {
    return {};
  }
  const int64_t bags = grad.size(0);
  const Tensor shares = mode == kSumOfBag ? grad
                                          : grad.div(bag_sizes.narrow(0, 0, bags)
                                                         .clamp_min(1)
                                                         .unsqueeze(1)
                                                         .to(accumulator_of(grad.scalar_type())))
                                                .to(grad.scalar_type());
  const Edges edges{{ids_without(index, size, padding)}, {ids_without(bag_of_id, bags, kNoRow)}};
  const Tensor by_member = weights && weights->defined()
                               ? weights->to(accumulator_of(weights->scalar_type())).unsqueeze(1)
                               : Tensor();
  return spmm(shares.unsqueeze(0), by_member, edges, size)[0].variable_data();
}

}  // namespace torchmask::routes
