// The adjoint of a gather: a plain sum by an index.
#include "../support/autograd.h"
#include "reduce_into.h"

namespace torchmask {

const decltype(sum_rows) sum_rows("_sum_rows");

namespace {

Tensor sum_rows_kernel(const Tensor& input, const Tensor& index, const OptionalTensor& sort,
                       const OptionalTensor& base, Shape shape, int64_t dim, int64_t dims,
                       OptionalDim along, int64_t mode, bool deterministic, bool check,
                       std::string_view op) {
  Tensor output = allocate(shape, input.options());
  if (output.is_meta()) return output;
  ReduceInto{output,          base.value_or(Tensor()),
             input,           {index, mode, {dim, dims, along}},
             Reduction::kSum, true,
             deterministic,   sort.value_or(Tensor())}
      .run(check, op);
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

void sum_rows_in_place(const Tensor& target, const Tensor& input, const Address& at,
                       bool deterministic, bool check, std::string_view op) {
  const auto [dim, dims, along] = at.span;
  with_sum_derivatives(
      input, at.index, {}, target, target.sym_sizes(), dim, dims, along, at.mode, deterministic,
      [&] {
        ReduceInto{target, target, input, at, Reduction::kSum, true, deterministic}.run(check, op);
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
