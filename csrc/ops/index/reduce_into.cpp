#include "reduce_into.h"

#include <ATen/Context.h>
#include <ATen/ops/full.h>
#include <ATen/ops/view_as_real.h>

#include "../../cpu/tuning.h"
#include "../support/fill_value.h"
#include "../support/in_place.h"
#include "pairs.h"
#include "tiles.h"

namespace torchmask {
namespace {

// Without a sort, results that need a wider type gather in a copy of the output. It may have this
// many rows for each member.
constexpr int64_t kCopiedRows = 8;

Tensor as_real(const Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

Scalar identity_for(Reduction reduction, ScalarType dtype) {
  if (dtype == at::kInt && !is_sum(reduction))
    return reduction == Reduction::kMax ? INT32_MIN : INT32_MAX;
  if (at::isIntegralType(dtype, /*includeBool=*/true)) return identity_of<int64_t>(reduction);
  return identity_of<double>(reduction);
}

class Reducer : ReduceInto {
 public:
  Reducer(const ReduceInto& task, bool check, std::string_view op)
      : ReduceInto(task),
        op_(op),
        backend_(output.device()),
        checked_(backend_, at.index, output.sizes().slice(at.span.dim, at.span.dims), at.span.along,
                 IndexMode(at.mode), check),
        axis_(output.sizes(), at.span.dim, at.span.dims),
        count_(at.index.numel()),
        dtype_(output.scalar_type()),
        in_place_(base.is_same(output)) {}

  void operator()() const {
    if (output.numel() == 0) return checked_.check_all(op_);
    if (dtype_ == at::kLong && reduction == Reduction::kMean)
      return in_place_ ? through_copy() : by_limbs();
    if (wants_tiles()) {
      if (const Tiles tiles(output, at.span, members, reduction, includes_base, in_place_);
          tiles.fit())
        return in_tiles(tiles);
    }
    const bool sorts = !skips_sort();
    if (in_place_ && !can_write_named_rows(sorts)) return through_copy();
    sorts ? with_sort() : without_sort();
  }

 private:
  // The dtype of the table that terms are folded into, if there is no sort.
  ScalarType wide_dtype() const {
    const ScalarType dtype = reduced_as(dtype_);
    if (reduction == Reduction::kMean && dtype == at::kInt) return at::kLong;
    return size_of(number_of(dtype)) == 2 ? c10::promoteTypes(dtype, at::kFloat) : dtype;
  }

  int64_t terms() const { return axis_.outer * count_ * axis_.inner; }
  bool needs_pass_over_output() const {
    return wide_dtype() != dtype_ || reduction == Reduction::kMean;
  }
  bool touches_few_rows() const { return axis_.length > kCopiedRows * count_; }

  // Atomics add in no fixed order, which only a plain sum of floats may show.
  bool may_use_atomics() const {
    return !is_sum(reduction) || at::isIntegralType(reduced_as(dtype_), /*includeBool=*/false) ||
           (reduction == Reduction::kSum && includes_base && !deterministic &&
            !at::globalContext().deterministicAlgorithms());
  }

  // Tiles write the whole output just once, but take each term more slowly than an atomic does.
  bool wants_tiles() const {
    if (!backend_.gpu() || sort.defined()) return false;
    if (!output.is_contiguous()) return false;
    const bool atomics_serve = may_use_atomics() && !needs_pass_over_output();
    if (in_place_ ? atomics_serve || touches_few_rows() : atomics_serve && count_ > axis_.length)
      return false;
    return are_narrow(output, axis_.inner) ||
           terms() < backend_.gpu()->tuning().unsorted_widened_elements;
  }

  bool skips_sort() const {
    if (sort.defined() || (needs_pass_over_output() && touches_few_rows())) return false;
    const bool narrow = are_narrow(output, axis_.inner);
    if (!backend_.gpu()) {
      const int64_t elements = terms() + (needs_pass_over_output() ? output.numel() : 0);
      return narrow || elements < cpu::tuning::kUnsortedElements;
    }
    if (!may_use_atomics()) return false;
    const Gpu::Tuning tuning = backend_.gpu()->tuning();
    if (!needs_pass_over_output() &&
        (terms() < tuning.unsorted_elements || !output.is_contiguous()))
      return true;
    return terms() < tuning.unsorted_widened_elements ||
           (narrow && (!is_sum(reduction) || count_ / axis_.length < tuning.crowded_row));
  }

  // Whether the kernels of one way can reduce in place, and leave all other rows alone.
  bool can_write_named_rows(bool sorts) const {
    if (reduced_as(dtype_) != dtype_) return false;
    if (sorts) return output.is_contiguous();
    return includes_base ? reduction != Reduction::kMean : !needs_pass_over_output();
  }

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
    ReduceInto{results,
               old,
               members.reshape_symint(listed(count_)),
               {slots, kResolved, {dim}},
               reduction,
               includes_base,
               deterministic}
        .run(false, op_);
    mark_changed(output);
    put_pairs(backend_, output, {dim, dims}, resolved_indices(rows, axis_.length), results);
  }

  void by_limbs() const {
    checked_.check_all(op_);
    output.copy_(
        mean_by_limbs(members, base, count_, [&](const Tensor& terms, const Tensor& start) {
          Tensor sums = allocate(output.sym_sizes(), output.options());
          ReduceInto{sums, start, terms, at, Reduction::kSum, includes_base}.run(false, op_);
          return sums;
        }));
  }

  void in_tiles(const Tiles& tiles) const {
    if (in_place_) {
      if (checked_.indices.fault) checked_.check_all(op_);
      mark_changed(output);
      tiles.fold(backend_, checked_.unreported(), base, output);
    } else {
      tiles.fold(backend_, checked_.indices, base, output);
      checked_.raise_if_bad(op_);
    }
  }

  void without_sort() const {
    const ScalarType wide = wide_dtype();
    if (!in_place_) {
      const Tensor results = wide != dtype_ ? allocate_like(output, wide) : output;
      fold_into(with_base(results), checked_.indices);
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
    fold_into(output, checked_.unreported());
  }

  void through_partials(ScalarType wide) const {
    const Tensor partials = allocate_like(output, wide), reals = as_real(partials);
    // Adding -0.0 changes no number, and a sum of terms has those bits only if all terms do.
    const Scalar identity = is_sum(reduction) ? Scalar(-0.0) : identity_for(reduction, wide);
    reals.fill_(identity);
    fold_into(partials, checked_.indices);
    checked_.raise_if_bad(op_);
    mark_changed(output);
    const job::FoldPartials job{number_of(dtype_),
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
  void fold_into(const Tensor& results, const Indices& indices) const {
    const ScalarType wide = results.scalar_type();
    const bool is_16_bit = size_of(number_of(reduced_as(dtype_))) == 2;
    const Tensor terms = as_real(is_16_bit ? members : members.to(wide)), sums = as_real(results);
    const Tensor divisors =
        reduction == Reduction::kMean ? count_terms(indices, sums.dim()) : Tensor();
    if (!includes_base) {
      put_pairs(backend_, results, at.span, indices,
                filled(members.sizes(), identity_for(reduction, wide), wide));
    }
    fold_pairs(backend_, sums, at.span, indices, terms, reduction);
    if (divisors.defined()) wide == at::kLong ? sums.div_(divisors, "floor") : sums.div_(divisors);
  }

  // The number of terms of each row, or 1 if it has none. The result broadcasts to a table of this
  // many dims.
  Tensor count_terms(const Indices& indices, int64_t table_dims) const {
    const auto [dim, dims, along] = at.span;
    const ScalarType dtype = id_dtype(count_, 0);
    Tensor counts = at::full(output.sizes().slice(dim, dims), int{includes_base},
                             output.options().dtype(dtype));
    fold_pairs(backend_, counts, {0, dims, along}, indices, filled(at.index.sizes(), 1, dtype),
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
    const Tensor ids = sort.defined() ? at.index : checked_.to_ids(id_dtype(count_, axis_.length));
    const bool is_sorted = checked_.are_known_sorted(ids);
    std::optional<Grouping> grouping;
    Tensor start = base;
    const auto reduce = [&] {
      terms.reduce(backend_, *grouping, reduction, start, base.defined() && includes_base, output);
    };
    checked_.raise_if_bad(op_, [&] {
      if (writes_base_first()) start = with_base(output);
      grouping.emplace(backend_, ids, sort, axis_.length, is_sorted);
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

bool are_narrow(const Tensor& table, const SymInt& row_elements) {
  const SymInt bytes = row_elements * c10::elementSize(reduced_as(table.scalar_type()));
  return TORCH_STATICALLY_KNOWN_TRUE(bytes.sym_lt(kUnsortedRowBytes));
}

void ReduceInto::run(bool check, std::string_view op) const { Reducer(*this, check, op)(); }

}  // namespace torchmask
