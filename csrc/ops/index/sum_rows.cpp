// The adjoint of a gather: a plain sum by an index. Only this reduction can do without a sort.
#include <ATen/Context.h>

#include "../../cpu/tuning.h"
#include "../support/autograd.h"
#include "../support/in_place.h"
#include "terms.h"

namespace torchmask {

const decltype(sum_rows) sum_rows("_sum_rows");

namespace {

// Whether to add each term where it goes as it comes, which a GPU does with atomics.
bool skips_sort(const Backend& backend, const Axis& axis, int64_t count, ScalarType dtype,
                bool deterministic) {
  const int64_t row_bytes = axis.inner * c10::elementSize(dtype),
                terms = axis.outer * count * axis.inner;
  if (!backend.gpu())
    return row_bytes < cpu::tuning::kUnsortedRowBytes || terms < cpu::tuning::kUnsortedElements;
  if (!at::isIntegralType(dtype, /*includeBool=*/false) &&
      (deterministic || at::globalContext().deterministicAlgorithms())) {
    return false;
  }
  const Gpu::Tuning tuning = backend.gpu()->tuning();
  return terms < tuning.unsorted_elements ||
         (row_bytes < tuning.unsorted_row_bytes && count / axis.length < tuning.crowded_row);
}

// `base` is optional, and may be the output. That is then left alone until the index has passed.
void sum_into(const Tensor& output, const Tensor& base, const Tensor& input, const Tensor& index,
              const Tensor& sort, int64_t dim, int64_t dims, OptionalDim along, int64_t mode,
              bool deterministic, bool check, std::string_view op) {
  const Backend backend(output.device());
  const CheckedIndices checked(backend, index, output.sizes().slice(dim, dims), along,
                               IndexMode(mode), check);
  const Axis axis(output.sizes(), dim, dims);
  const int64_t count = index.numel();
  const ScalarType dtype = output.scalar_type(), ids = id_dtype(count, axis.length);
  const bool in_place = base.is_same(output);
  if (output.numel() == 0) {
    checked.to_ids(ids);
    return checked.raise_if_bad(op);
  }
  const Terms terms(dtype, axis.outer, axis.inner, input);

  // Sums that need a wider type, or that must wait for a check, gather in a copy of the output. It
  // may be little larger than the terms.
  ScalarType wide = reduced_as(dtype);
  if (size_of(number_of(wide)) == 2) wide = c10::promoteTypes(wide, at::kFloat);
  const bool may_copy = axis.length <= 2 * count, waits = in_place && checked.indices.fault;
  if (!sort.defined() && (wide == dtype || may_copy) &&
      skips_sort(backend, axis, count, reduced_as(dtype), deterministic)) {
    const auto add_to = [&](const Tensor& sums) {
      if (!sums.is_same(base)) base.defined() ? sums.copy_(base) : sums.zero_();
      terms.add(backend, checked.indices, sums);
      checked.raise_if_bad(op);
      return sums;
    };
    if (wide != dtype || (waits && may_copy)) {
      const Tensor sums = add_to(allocate(output.sym_sizes(), output.options().dtype(wide)));
      if (in_place) mark_changed(output);
      output.copy_(sums);
    } else if (in_place) {
      if (waits) checked.to_ids(ids), checked.raise_if_bad(op);
      mark_changed(output);
      Indices passed = checked.indices;
      passed.fault = nullptr;
      terms.add(backend, passed, output);
    } else {
      add_to(output);
    }
    return;
  }

  const Tensor rows = sort.defined() ? index : checked.to_ids(ids);
  std::optional<Grouping> grouping;
  const auto reduce = [&] {
    terms.reduce(backend, *grouping, Reduction::kSum, base, true, output);
  };
  checked.raise_if_bad(op, [&] {
    grouping.emplace(backend, rows, sort, axis.length);
    if (!in_place) reduce();
  });
  if (!in_place) return;
  mark_changed(output);
  reduce();
}

Tensor sum_rows_kernel(const Tensor& input, const Tensor& index, const OptionalTensor& sort,
                       const OptionalTensor& base, Shape shape, int64_t dim, int64_t dims,
                       OptionalDim along, int64_t mode, bool deterministic, bool check,
                       std::string_view op) {
  Tensor output = allocate(shape, input.options());
  if (output.is_meta()) return output;
  sum_into(output, base.value_or(Tensor()), input, index, sort.value_or(Tensor()), dim, dims, along,
           mode, deterministic, check, op);
  return output;
}

template <class Forward>
Tensor with_sum_derivatives(const Tensor& input, const Tensor& index, const OptionalTensor& sort,
                            const Tensor& base, Shape shape, int64_t dim, int64_t dims,
                            OptionalDim along, int64_t mode, bool deterministic,
                            const Forward& forward) {
  return differentiable(
      "SumRows", {base, input},
      TensorList{input.requires_grad() ? index : Tensor(), sort.value_or(Tensor())}, forward,
      [&](const Tensors& t) {
        return sum_rows(t[1], index, sort, if_defined(t[0]), shape, dim, dims, along, mode,
                        deterministic, false, "index_add");
      },
      [=](const Gradient& g) -> Tensors {
        return {g.wanted[0] ? g.as_given[0] : Tensor(),
                g.wanted[1] ? gather(g.of_result(), g.saved[0], if_defined(g.saved[1]), dim, dims,
                                     along, mode, 0, false, "take")
                            : Tensor()};
      });
}

Tensor sum_rows_autograd(const Tensor& input, const Tensor& index, const OptionalTensor& sort,
                         const OptionalTensor& base, Shape shape, int64_t dim, int64_t dims,
                         OptionalDim along, int64_t mode, bool deterministic, bool check,
                         std::string_view op) {
  return with_sum_derivatives(input, index, sort, base.value_or(Tensor()), shape, dim, dims, along,
                              mode, deterministic, [&] {
                                return sum_rows(input, index, sort, base, shape, dim, dims, along,
                                                mode, deterministic, check, op);
                              });
}

}  // namespace

void sum_rows_in_place(const Tensor& target, const Tensor& input, const Tensor& index, int64_t dim,
                       int64_t dims, OptionalDim along, int64_t mode, bool deterministic,
                       bool check, std::string_view op) {
  with_sum_derivatives(input, index, {}, target, target.sym_sizes(), dim, dims, along, mode,
                       deterministic, [&] {
                         sum_into(target, target, input, index, {}, dim, dims, along, mode,
                                  deterministic, check, op);
                         return target;
                       });
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(
      library,
      "_sum_rows(Tensor input, Tensor index, Tensor? sort, Tensor? base, SymInt[] shape, "
      "int dim, int dims, int? along, int mode, bool deterministic, bool check, str op) -> Tensor",
      sum_rows_kernel, sum_rows_autograd);
}

}  // namespace torchmask
