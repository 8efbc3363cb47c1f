#include "scatter_into.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/view_as_real.h>

#include "../support/in_place.h"
#include "pairs.h"
#include "strategy.h"

namespace torchmask {
namespace {

Tensor as_real(const Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

Scalar identity_for(Reduction reduction, ScalarType dtype) {
  if (dtype == at::kInt && !is_sum(reduction))
    return reduction == Reduction::kMax ? INT32_MIN : INT32_MAX;
  if (at::isIntegralType(dtype, /*includeBool=*/true)) return identity_of<int64_t>(reduction);
  return identity_of<double>(reduction);
}

struct Operands {
  const Tensor &output, &base, &members;
  const Address& at;
};

class Scatterer : Operands, Scattering {
 public:
  Scatterer(const Operands& operands, Scattering how, Caller caller)
      : Operands(operands),
        Scattering(how),
        op_(caller.op),
        backend_(output.device()),
        checked_(backend_, at.index, output.sizes().slice(at.span.dim, at.span.dims), at.span.along,
                 IndexMode(at.mode), caller.check),
        axis_(output.sizes(), at.span.dim, at.span.dims),
        count_(at.index.numel()),
        dtype_(output.scalar_type()),
        in_place_(base.is_same(output)) {}

  void operator()() const {
    if (output.numel() == 0) return checked_.check_all(op_);
    const ScatterProblem problem{
        dtype_, *this, axis_, count_, in_place_, output.is_contiguous(), at.sort.defined()};
    switch (choose_strategy(problem, backend_.gpu())) {
      case Strategy::kUnsorted:
        return without_sort(problem.wide_dtype());
      case Strategy::kSorted:
        return with_sort();
      case Strategy::kThroughCopy:
        return through_copy();
      case Strategy::kByLimbs:
        return by_limbs();
    }
  }

 private:
  // Reduces out of place, and copies back the rows that the index names. If those are few, the copy
  // holds only them, in the order of their ids.
  void through_copy() const {
    const auto [dim, dims, along] = at.span;
    const Tensor ids = checked_.to_ids(id_dtype(count_, axis_.length));
    checked_.raise_if_bad(op_);
    if (count_ == 0) return mark_changed(output);
    const int64_t size = count_ > INT32_MAX ? axis_.length : lesser(count_, axis_.length);
    const auto listed = [&](int64_t n) {
      return replace_dims(output.sym_sizes(), dim, dims, SymInt(n));
    };
    const Tensor slots =
        size == axis_.length ? ids : at::searchsorted(std::get<0>(ids.sort()), ids);
    const Tensor rows = ids.new_full({size}, kNoRow),
                 old = allocate(listed(size), output.options());
    put_pairs(backend_, rows, {0}, resolved_indices(slots, size), ids);
    gather_into(backend_, output, {dim, dims}, resolved_indices(rows, axis_.length), {}, old);
    const Tensor results = allocate(listed(size), output.options());
    scatter_into(results, old, members.reshape_symint(listed(count_)), {slots, kResolved, {dim}},
                 *this, {op_});
    mark_changed(output);
    put_pairs(backend_, output, {dim, dims}, resolved_indices(rows, axis_.length), results);
  }

  void by_limbs() const {
    checked_.check_all(op_);
    output.copy_(
        mean_by_limbs(members, base, count_, [&](const Tensor& terms, const Tensor& start) {
          Tensor sums = allocate(output.sym_sizes(), output.options());
          scatter_into(sums, start, terms, at, {{Reduction::kSum, includes_base}}, {op_});
          return sums;
        }));
  }

  void without_sort(ScalarType wide) const {
    if (!in_place_) {
      const Tensor results = wide != dtype_ ? allocate_like(output, wide) : output;
      reduce_into(base.defined() ? results.copy_(base) : results.zero_(), checked_.indices);
      return checked_.raise_if_bad(op_, [&] {
        if (wide != dtype_) output.copy_(results);
      });
    }
    if (wide != dtype_) return through_partials(wide);
    // In place, nothing is written until the indices have passed.
    if (checked_.indices.fault) checked_.check_all(op_);
    mark_changed(output);
    reduce_into(output, checked_.unreported());
  }

  // In place, for 16 bits. The terms gather in a table of floats, and an element of it that keeps
  // the bits of the identity got none. Adding -0.0 changes no number.
  void through_partials(ScalarType wide) const {
    const Tensor partials = allocate(output.sym_sizes(), output.options().dtype(wide));
    const Tensor reals = as_real(partials), target = as_real(output);
    const float identity = is_sum(reduction) ? -0.0f : identity_of<float>(reduction);
    reals.fill_(identity);
    reduce_into(partials, checked_.indices);
    const int64_t n = reals.numel();
    const Tensor places =
        at::arange(n, output.options().dtype(id_dtype(n, n)))
            .masked_fill_(reals.view(at::kInt).view(n).eq(bit_cast<int>(identity)), kNoRow);
    const Tensor results = is_sum(reduction)              ? reals.add_(target)
                           : reduction == Reduction::kMax ? reals.maximum(target)
                                                          : reals.minimum(target);
    const Tensor rounded = results.to(target.scalar_type()).view(n);
    checked_.raise_if_bad(op_);
    mark_changed(output);
    put_pairs(backend_, target, {0, target.dim()}, resolved_indices(places, n), rounded);
  }

  // An allocation that fails must leave `results` as it was, so all come first.
  void reduce_into(const Tensor& results, const Indices& indices) const {
    const ScalarType wide = results.scalar_type();
    const bool is_16_bit = size_of(number_of(reduced_as(dtype_))) == 2;
    const Tensor terms = as_real(is_16_bit ? members : members.to(wide)), sums = as_real(results);
    const Tensor divisors =
        reduction == Reduction::kMean ? count_terms(indices, sums.dim()) : Tensor();
    if (!includes_base) {
      put_pairs(backend_, results, at.span, indices,
                filled(members.sizes(), identity_for(reduction, wide), wide));
    }
    scatter_pairs(backend_, sums, at.span, indices, terms, reduction);
    if (divisors.defined()) wide == at::kLong ? sums.div_(divisors, "floor") : sums.div_(divisors);
  }

  // The number of terms of each row, or 1 if it has none. The result broadcasts to a table of this
  // many dims.
  Tensor count_terms(const Indices& indices, int64_t table_dims) const {
    const auto [dim, dims, along] = at.span;
    const ScalarType dtype = id_dtype(count_, 0);
    Tensor counts = at::full(output.sizes().slice(dim, dims), int{includes_base},
                             output.options().dtype(dtype));
    scatter_pairs(backend_, counts, {0, dims, along}, indices, filled(at.index.sizes(), 1, dtype),
                  Reduction::kSum);
    while (dim + counts.dim() < table_dims) counts = counts.unsqueeze(-1);
    return counts.clamp_min_(1);
  }

  Tensor filled(at::IntArrayRef shape, const Scalar& value, ScalarType dtype) const {
    return at::full({}, value, output.options().dtype(dtype)).expand(shape);
  }

  void with_sort() const {
    const Terms terms(dtype_, axis_.outer, axis_.inner, members);
    const Tensor ids =
        at.sort.defined() ? at.index : checked_.to_ids(id_dtype(count_, axis_.length));
    const bool is_sorted = checked_.are_known_sorted(ids);
    std::optional<SegmentPlan> plan;
    const auto reduce = [&] {
      terms.spmm(backend_, *plan, reduction, base, base.defined() && includes_base, output);
    };
    checked_.raise_if_bad(op_, [&] {
      plan.emplace(backend_, ids, at.sort, axis_.length, is_sorted);
      if (!in_place_) reduce();
    });
    if (!in_place_) return;
    mark_changed(output);
    reduce();
  }

  const std::string_view op_;
  const Backend backend_;
  const CheckedIndices checked_;
  const Axis axis_;
  const int64_t count_;
  const ScalarType dtype_;
  const bool in_place_;
};

}  // namespace

void scatter_into(const Tensor& output, const Tensor& base, const Tensor& members,
                  const Address& at, Scattering how, Caller caller) {
  Scatterer({output, base, members, at}, how, caller)();
}

}  // namespace torchmask
