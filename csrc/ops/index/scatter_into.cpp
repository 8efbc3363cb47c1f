#include "scatter_into.h"

#include <ATen/ops/full.h>
#include <ATen/ops/view_as_real.h>

#include "../support/fill_value.h"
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
  // holds only them: one for each member, of which the last with each id gets the result.
  void through_copy() const {
    const auto [dim, dims, along] = at.span;
    const Tensor ids = checked_.to_ids(id_dtype(count_, axis_.length));
    checked_.raise_if_bad(op_);
    if (count_ == 0) return mark_changed(output);
    const int64_t size = lesser(count_, axis_.length);
    const auto listed = [&](int64_t n) {
      return replace_dims(output.sym_sizes(), dim, dims, SymInt(n));
    };
    Tensor rows = allocate(SymInt(size), ids.options()), slots = ids, old;
    if (size == axis_.length) {
      put_pairs(backend_, rows.fill_(kNoRow), {0}, resolved_indices(ids, size), ids);
      old = output.reshape_symint(listed(size));
    } else {
      slots = allocate(SymInt(size), ids.options());
      keep_last(backend_, ids, axis_.length, rows, slots);
      old = allocate(listed(size), output.options());
      gather_into(backend_, output, {dim, dims}, resolved_indices(rows, axis_.length), {}, old);
    }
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
      reduce_into(with_base(results), checked_.indices);
      return checked_.raise_if_bad(op_, [&] {
        if (wide != dtype_) output.copy_(results);
      });
    }
    // In place, nothing is written until the indices have passed. A small output gathers its terms
    // apart meanwhile, which costs less than a pass over the indices.
    const bool must_check = checked_.indices.fault;
    if (wide != dtype_ || (must_check && includes_base && output.nbytes() < at.index.nbytes() / 2))
      return through_partials(wide);
    if (must_check) checked_.check_all(op_);
    mark_changed(output);
    reduce_into(output, checked_.unreported());
  }

  void through_partials(ScalarType wide) const {
    const Tensor partials = allocate_like(output, wide), reals = as_real(partials);
    // Adding -0.0 changes no number, and a sum of terms has those bits only if all terms do.
    const Scalar identity = is_sum(reduction) ? Scalar(-0.0) : identity_for(reduction, wide);
    reals.fill_(identity);
    reduce_into(partials, checked_.indices);
    checked_.raise_if_bad(op_);
    mark_changed(output);
    const job::MergePartials job{number_of(dtype_),
                                 reduction,
                                 reals.numel(),
                                 reals.const_data_ptr(),
                                 constant_of(identity, reals.scalar_type()),
                                 view_of(as_real(output), memory_order(reals))};
    backend_.run(&job);
  }

  Tensor with_base(const Tensor& results) const {
    return base.defined() ? results.copy_(base) : results.zero_();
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

  // A GPU writes all rows of the output if few of them get terms. After the sort, that would push
  // the sorted lists out of the cache.
  bool writes_base_first() const {
    return backend_.gpu() && !in_place_ &&
           count_ * axis_.inner * output.element_size() <
               axis_.length * backend_.gpu()->tuning().search_bytes;
  }

  void with_sort() const {
    const Terms terms(dtype_, axis_.outer, axis_.inner, members);
    const Tensor ids =
        at.sort.defined() ? at.index : checked_.to_ids(id_dtype(count_, axis_.length));
    const bool is_sorted = checked_.are_known_sorted(ids);
    std::optional<SegmentPlan> plan;
    Tensor start = base;
    const auto reduce = [&] {
      terms.spmm(backend_, *plan, reduction, start, base.defined() && includes_base, output);
    };
    checked_.raise_if_bad(op_, [&] {
      if (writes_base_first()) start = with_base(output);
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
