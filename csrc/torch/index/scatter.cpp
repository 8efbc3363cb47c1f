// The primitive that reduces by an index, and its derivatives.
#include <ATen/ops/ones.h>

#include "../segment/derivative.h"
#include "scatter_into.h"
#include "strategy.h"

namespace torchmask {
namespace {

// The dispatcher takes no struct.
template <auto Function>
Tensor from_flat_arguments(const Tensor& input, const Tensor& index, const OptionalTensor& sort,
                           const OptionalTensor& base, Shape shape, int64_t dim, int64_t dims,
                           OptionalDim along, int64_t mode, int64_t reduction, bool includes_base,
                           bool deterministic, bool check, std::string_view op) {
  return Function(input, {index, mode, {dim, dims, along}, or_undefined(sort)}, shape,
                  or_undefined(base), {{Reduction(reduction), includes_base}, deterministic},
                  {op, check});
}

Tensor scatter_real(const Tensor& input, const Address& at, Shape shape, const Tensor& base,
                    Scattering how, Caller caller) {
  Tensor output = allocate(shape, input.options());
  if (!output.is_meta()) scatter_into(output, base, input, at, how, caller);
  return output;
}

const Operator<decltype(from_flat_arguments<scatter_real>)> scatter_op("_scatter");

template <class Forward>
Tensor with_sum_derivatives(const Tensor& input, const Address& at, Shape shape, const Tensor& base,
                            Scattering how, const Forward& forward) {
  return differentiable(
      "ScatterSum", {base, input}, TensorList{input.requires_grad() ? at.index : Tensor(), at.sort},
      forward, [&](const Tensors& t) { return scatter(t[1], at, shape, t[0], how, {"index_add"}); },
      [mode = at.mode, span = at.span](const Gradient& g) -> Tensors {
        return {g.wanted[0] ? g.as_given[0] : Tensor(),
                g.wanted[1] ? gather(g.of_result(), {g.saved[0], mode, span, g.saved[1]}, {"take"})
                            : Tensor()};
      });
}

// Any other scatter has the derivative of the SpMM whose groups are the rows that its index names.
class AsSpmm {
 public:
  AsSpmm(const Address& at, Shape shape) : members_(at.index.sym_numel()) {
    const auto [dim, dims, along] = at.span;
    outer_ = product(shape.slice(0, dim)), size_ = product(shape.slice(dim, dims)),
    inner_ = product(shape.slice(dim + dims));
    ids_ = to_ids(at.index, shape.slice(dim, dims), along, at.mode, id_dtype(members_, size_),
                  false, "scatter_reduce");
  }

  Tensor members(const Tensor& t) const {
    return t.defined() ? t.reshape_symint({outer_, members_, inner_}) : t;
  }
  Tensor table(const Tensor& t) const {
    return t.defined() ? t.reshape_symint({outer_, size_, inner_}) : t;
  }

  ReductionDerivative derivative(Combination how, ScalarType dtype, const Tensor& input,
                                 const Tensor& base, const Tensor& result) const {
    const auto count = [&](const Edges& edges) {
      if (edges.message.kind == message::kWeighted)
        return sum(at::ones({}, ids_.options()).expand_symint({1, members_, 1}));
      const Tensor& maxima = edges.message.by_group;
      if (!are_narrow(dtype, inner_)) return count_ties(edges, size_);
      // Writing the tie mask out costs less here than a sort does.
      return sum(
          spmm(ones_like_rows(maxima), {}, edges.reversed(), members_).to(ids_.scalar_type()));
    };
    return {{{ids_}},
            size_,
            how,
            dtype,
            /*has_base=*/true,
            {members(input), {}, table(base), table(result)},
            count};
  }

 private:
  Tensor sum(const Tensor& terms) const {
    return scatter(terms, {ids_, kResolved, {1}}, {terms.sym_size(0), size_, terms.sym_size(2)}, {},
                   {}, {"scatter_reduce"});
  }

  SymInt members_, outer_, size_, inner_;
  Tensor ids_;
};

Tensor scatter_autograd(const Tensor& input, const Address& at, Shape shape, const Tensor& base,
                        Scattering how, Caller caller) {
  Tensor result;
  const auto forward = [&] { return result = scatter(input, at, shape, base, how, caller); };
  if (how.reduction == Reduction::kSum && how.includes_base)
    return with_sum_derivatives(input, at, shape, base, how, forward);

  const bool is_extreme = !is_sum(how.reduction);
  const Tensors saved{at.index, is_extreme ? input : Tensor(),
                      is_extreme && how.includes_base ? base : Tensor()};
  const int first_result = 0;
  return differentiable(
      "ScatterReduce", {input, base}, {saved, c10::ArrayRef(&first_result, is_extreme ? 1 : 0)},
      forward,
      [&](const Tensors& t) {
        const AsSpmm seen(at, shape);
        return seen.derivative(how, input.scalar_type(), input, base, result)
            .push_forward(seen.members(t[0]), {}, seen.table(t[1]))
            .reshape_symint(shape);
      },
      [=, mode = at.mode, span = at.span,
       given = ShapeVector(input.sym_sizes())](const Gradient& g) -> Tensors {
        const Tensor grad = g.of_result();
        const AsSpmm seen({g.saved[0], mode, span}, grad.sym_sizes());
        const Tensors grads = seen.derivative(how, grad.scalar_type(), g.saved[1], g.saved[2],
                                              is_extreme ? g.saved[3] : Tensor())
                                  .pull_back(seen.table(grad), g.saved[0].sym_numel(), 1,
                                             {g.wanted[0], false, g.wanted[1]});
        return {g.wanted[0] ? grads[0].reshape_symint(given) : Tensor(),
                g.wanted[1] ? grads[2].reshape_symint(grad.sym_sizes()) : Tensor()};
      });
}

}  // namespace

Tensor scatter(const Tensor& input, const Address& at, Shape shape, const Tensor& base,
               Scattering how, Caller caller) {
  const auto [dim, dims, along] = at.span;
  return scatter_op(input, at.index, if_defined(at.sort), if_defined(base), shape, dim, dims, along,
                    at.mode, int64_t(how.reduction), how.includes_base, how.deterministic,
                    caller.check, caller.op);
}

void scatter_in_place(const Tensor& target, const Tensor& input, const Address& at, Scattering how,
                      Caller caller) {
  with_sum_derivatives(input, at, target.sym_sizes(), target, how, [&] {
    scatter_into(target, target, input, at, how, caller);
    return target;
  });
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_scatter(Tensor input, Tensor index, Tensor? sort, Tensor? base, SymInt[] "
                   "shape, int dim, int dims, int? along, int mode, int reduction, bool "
                   "includes_base, bool deterministic, bool check, str op) -> Tensor",
                   from_flat_arguments<scatter_real>, from_flat_arguments<scatter_autograd>);
}

}  // namespace torchmask
