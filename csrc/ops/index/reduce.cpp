// The general reduction and its derivatives.
//
// The sum of weights[j] * a[group j] . b[source j] is linear in each of its three factors. Its
// gradients by a and by b are reductions, and that by the weights is a dot product for each member.
// A mean is a sum that is divided afterwards. So are a maximum and a minimum, as far as derivatives
// go: the sum of the terms that attain the result, divided by their number.
#include "reduce.h"

#include <ATen/ops/ones.h>

#include "../support/autograd.h"

namespace torchmask {
namespace {

// Operators take a Links as these arguments.
#define TM_LINKS_SCHEMA                                                        \
  "Tensor? groups, Tensor? group_sort, Tensor? sources, Tensor? source_sort, " \
  "Tensor? gate_by_group, Tensor? gate_by_source, Tensor? gate_weights, bool result_is_by_group"

using Maybe = const OptionalTensor&;

template <class... First>
using OverLinks = Operator<Tensor(First..., Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, bool)>;

Tensor or_undefined(Maybe tensor) { return tensor.value_or(Tensor()); }

// A kernel for an operator OverLinks, from a function that takes them whole.
template <auto Function, class... First>
Tensor joining_links(First... first, Maybe groups, Maybe group_sort, Maybe sources,
                     Maybe source_sort, Maybe by_group, Maybe by_source, Maybe weights,
                     bool result_is_by_group) {
  return Function(first..., Links{{or_undefined(groups), or_undefined(group_sort)},
                                  {or_undefined(sources), or_undefined(source_sort)},
                                  {or_undefined(by_group), or_undefined(by_source),
                                   or_undefined(weights), result_is_by_group}});
}

template <class Op, class... First>
Tensor call_over(const Op& op, const Links& links, const First&... first) {
  const auto& [groups, sources, gate] = links;
  return op(first..., if_defined(groups.ids), if_defined(groups.sort), if_defined(sources.ids),
            if_defined(sources.sort), if_defined(gate.by_group), if_defined(gate.by_source),
            if_defined(gate.weights), gate.result_is_by_group);
}

// For autograd to save: the tensors of `links`, and then `more`.
constexpr int kLinkTensors = 7;

Tensors with_links(const Links& links, TensorList more) {
  const auto& [groups, sources, gate] = links;
  Tensors all{groups.ids,    groups.sort,    sources.ids, sources.sort,
              gate.by_group, gate.by_source, gate.weights};
  all.insert(all.end(), more.begin(), more.end());
  return all;
}

Links links_in(const Tensors& saved, bool result_is_by_group) {
  return {{saved[0], saved[1]},
          {saved[2], saved[3]},
          {saved[4], saved[5], saved[6], result_is_by_group}};
}

// Without values, it counts the terms that pass the gate, in accumulators.
const OverLinks<Maybe, Maybe, Maybe, SymInt, int64_t, bool> reduce_op("_reduce");
// For each member, the dot product of by_group[:, its group] and by_source[:, its source].
const OverLinks<const Tensor&, const Tensor&> dot_op("_dot");

Tensor reduce_kernel(Maybe values, Maybe weights, Maybe base, SymInt size, int64_t reduction,
                     bool includes_base, const Links& links) {
  const Tensor& model = values ? *values : links.gate.by_group;
  const ScalarType dtype = model.scalar_type();
  Tensor output = allocate({model.sym_size(0), size, model.sym_size(2)},
                           model.options().dtype(values ? dtype : accumulator_of(dtype)));
  if (output.is_meta() || output.numel() == 0) return output;
  const Backend backend(output.device());
  const Side &groups = links.groups, &sources = links.sources;
  if (dtype == at::kLong && Reduction(reduction) == Reduction::kMean) {
    const auto sum = [&](const Tensor& terms, const Tensor& start) {
      const Links own{groups, weights ? Side{} : sources};
      return reduce_kernel(terms, {}, if_defined(start), size, int64_t(Reduction::kSum),
                           includes_base, own);
    };
    // A product cannot be cut into limbs before it is made.
    Tensor terms = *values;
    if (weights && sources.ids.defined())
      terms = gather_kernel(terms, sources.ids, {}, 1, 1, {}, kResolved, 0, false, "aggregate");
    return mean_by_limbs(weights ? terms.mul(weights->unsqueeze(1)) : terms, or_undefined(base),
                         groups.ids.numel(), sum);
  }
  // The kernels want lists of one width, and are faster on narrow ones.
  const int64_t members = groups.ids.defined() ? groups.ids.numel() : output.size(1);
  const ScalarType narrowest = id_dtype(members, greater(output.size(1), model.size(1)));
  const auto narrowed = [&](const Tensor& list) {
    return list.defined() ? list.to(narrowest) : list;
  };
  Terms terms(dtype, model.size(0), model.size(2), or_undefined(values), narrowed(sources.ids),
              or_undefined(weights), links.gate);
  if (groups.ids.defined()) {
    Grouping grouping(backend, narrowed(groups.ids), narrowed(groups.sort), output.size(1));
    if (backend.gpu() && groups.ids.numel() >= backend.gpu()->tuning().uncached_members)
      terms.follow(backend, grouping);
    terms.reduce(backend, grouping, Reduction(reduction), or_undefined(base), includes_base,
                 output);
  } else {
    terms.list(backend, output.size(1), Order(sources.sort, model.size(1)).members, {}, {}, output);
  }
  return output;
}

Tensor dot_kernel(const Tensor& by_group, const Tensor& by_source, const Links& links) {
  const bool by_groups = links.groups.ids.defined();
  const Side& side = by_groups ? links.groups : links.sources;
  const ScalarType dtype = by_source.scalar_type();
  const auto options = by_source.options().dtype(accumulator_of(dtype));
  Tensor output = allocate(side.ids.sym_numel(), options);
  if (output.is_meta()) return output;
  if (output.numel() == 0 || by_group.numel() == 0 || by_source.numel() == 0) return output.zero_();

  const int64_t outer = by_source.size(0), inner = by_source.size(2), members = output.numel();
  const int64_t parts =
      ceil_div(inner * (by_source.is_complex() ? 2 : 1), job::ListTerms::kPartWidth);
  const Tensor dots = outer * parts == 1 ? output : allocate({outer, members, parts}, options);
  const Order order(side.sort, (by_groups ? by_group : by_source).size(1));
  Terms(dtype, outer, inner, by_source, links.sources.ids, {}, links.gate)
      .list(Backend(output.device()), members, order.members, links.groups.ids, by_group, dots);
  return dots.is_same(output) ? output : dots.sum(at::IntArrayRef{0, 2});
}

// Of shape [1, size, 1].
Tensor count_members(const Side& groups, const SymInt& size) {
  const Tensor counts =
      groups.sort.defined()
          ? groups.sort.narrow_symint(0, 1, size).sub(groups.sort.narrow_symint(0, 0, size))
          : sum_rows(at::ones({}, groups.ids.options()).expand_symint(groups.ids.sym_sizes()),
                     groups.ids, {}, {}, size, 0, 1, {}, kResolved, false, false, "aggregate");
  return counts.unsqueeze(0).unsqueeze(2);
}

// A reduction near its arguments: (the sum over `links`, plus the base where it takes part),
// divided by the divisor.
struct Linearised {
  Linearised(const Links& given, const Tensor& values, const Tensor& weights, const Tensor& base,
             const Tensor& result, const SymInt& size, Reduction reduction, ScalarType dtype,
             bool has_base, bool includes_base)
      : links(given) {
    const bool needs_counts = reduction == Reduction::kMean || (has_base && !includes_base);
    const Tensor counts = needs_counts ? count_members(links.groups, size) : Tensor();
    if (has_base && !includes_base) base_mask = counts.eq(0);
    if (reduction == Reduction::kMean)
      divisor = has_base && includes_base ? counts.add(1) : counts.clamp_min(1);
    if (reduction == Reduction::kMean && size_of(number_of(reduced_as(dtype))) == 2) {
      shares = gather(divisor.to(at::kFloat).reciprocal().flatten(), links.groups.ids, {}, 0, 1, {},
                      kResolved, 0, false, "take");
    }
    if (is_sum(reduction)) return;

    links.gate = {result.detach(), values.detach(), weights.defined() ? weights.detach() : weights};
    divisor = call_over(reduce_op, links, OptionalTensor(), OptionalTensor(), OptionalTensor(),
                        size, static_cast<int64_t>(Reduction::kSum), false);
    if (has_base && includes_base) base_mask = base.eq(result).logical_or(base.isnan());
    divisor = base_mask.defined() ? divisor.add(base_mask) : divisor.clamp_min(1);
  }

  Tensor at_base(const Tensor& tensor) const {
    return base_mask.defined() ? tensor.where(base_mask, 0) : tensor;
  }

  Tensor divided(const Tensor& tensor) const {
    if (!divisor.defined()) return tensor;
    return tensor.div(divisor.to(accumulator_of(tensor.scalar_type()))).to(tensor.scalar_type());
  }

  // Exactly one of these two divides the members' terms.
  Tensor by_group(const Tensor& sums) const { return shares.defined() ? sums : divided(sums); }
  Tensor by_member(const Tensor& weights) const {
    return !shares.defined() ? weights : weights.defined() ? weights.mul(shares) : shares;
  }

  Links links;
  Tensor base_mask, divisor;  // Undefined for everywhere, and for 1.
  // One over each member's divisor, for a mean in 16 bits, where a sum or a quotient of rows would
  // overflow or underflow on its way.
  Tensor shares;
};

Tensor primal_of(const Tensor& tensor) { return tensor.defined() ? tensor._fw_primal(0) : tensor; }

Tensor reduce_autograd(Maybe given_values, Maybe given_weights, Maybe given_base, SymInt size,
                       int64_t kind, bool includes_base, const Links& links) {
  const Tensor values = or_undefined(given_values), weights = or_undefined(given_weights),
               base = or_undefined(given_base);
  const auto reduction = Reduction(kind);
  const bool is_extreme = !is_sum(reduction), has_base = base.defined();
  const Tensors saved = with_links(links, {is_extreme || requires_grad(weights) ? values : Tensor(),
                                           is_extreme || requires_grad(values) ? weights : Tensor(),
                                           is_extreme && includes_base ? base : Tensor()});
  const int first_result = 0;
  Tensor result;
  return differentiable(
      "Reduce", {values, weights, base}, {saved, c10::ArrayRef(&first_result, is_extreme ? 1 : 0)},
      [&] {
        return result = call_over(reduce_op, links, given_values, given_weights, given_base, size,
                                  kind, includes_base);
      },
      [&](const Tensors& t) {
        const Linearised near(links, values, weights, base, result, size, reduction,
                              result.scalar_type(), has_base, includes_base);
        Tensor sum = reduce(t[0], near.by_member(primal_of(weights)), near.links, size);
        if (has_tangent(weights))
          sum = sum.add(reduce(primal_of(values), near.by_member(t[1]), near.links, size));
        sum = near.by_group(sum);
        return has_base ? sum.add(near.divided(near.at_base(t[2]))) : sum;
      },
      [=, sources = values.defined() ? values.sym_size(1) : SymInt(0),
       result_is_by_group = links.gate.result_is_by_group](const Gradient& g) -> Tensors {
        const Tensor* own = g.saved.data() + kLinkTensors;
        const Tensor &values = own[0], &weights = own[1], &base = own[2];
        const Linearised near(links_in(g.saved, result_is_by_group), values, weights, base,
                              is_extreme ? own[3] : Tensor(), size, reduction,
                              g.as_given[0].scalar_type(), has_base, includes_base);
        const Tensor grad = g.of_result(), share = near.by_group(grad);
        return {
            g.wanted[0] ? reduce(share, near.by_member(weights), near.links.reversed(), sources)
                        : Tensor(),
            g.wanted[1] ? near.by_member(call_over(dot_op, near.links, share, values)) : Tensor(),
            g.wanted[2] ? near.at_base(near.divided(grad)) : Tensor()};
      });
}

Tensor dot_autograd(const Tensor& by_group, const Tensor& by_source, const Links& links) {
  const Tensors saved = with_links(links, {by_group, by_source});
  return differentiable(
      "Dot", {by_group, by_source}, TensorList(saved),
      [&] { return call_over(dot_op, links, by_group, by_source); },
      [&](const Tensors& t) {
        return call_over(dot_op, links, t[0], primal_of(by_source))
            .add(call_over(dot_op, links, primal_of(by_group), t[1]));
      },
      [result_is_by_group = links.gate.result_is_by_group](const Gradient& g) -> Tensors {
        const Links links = links_in(g.saved, result_is_by_group);
        const Tensor &a = g.saved[kLinkTensors], &b = g.saved[kLinkTensors + 1];
        return {g.wanted[0] ? reduce(b, g.of_result(), links, a.sym_size(1)) : Tensor(),
                g.wanted[1] ? reduce(a, g.of_result(), links.reversed(), b.sym_size(1)) : Tensor()};
      });
}

template <auto Function>
constexpr auto as_reduce = joining_links<Function, Maybe, Maybe, Maybe, SymInt, int64_t, bool>;
template <auto Function>
constexpr auto as_dot = joining_links<Function, const Tensor&, const Tensor&>;

}  // namespace

Tensor reduce(const Tensor& values, const Tensor& weights, const Links& links, const SymInt& size,
              Reduction reduction, const Tensor& base, bool includes_base) {
  if (!links.groups.ids.defined() && !weights.defined() && !links.gate.by_group.defined()) {
    return gather(values, links.sources.ids, if_defined(links.sources.sort), 1, 1, {}, kResolved, 0,
                  false, "take");
  }
  return free_to_change(
      call_over(reduce_op, links, OptionalTensor(values), if_defined(weights), if_defined(base),
                size, static_cast<int64_t>(reduction), includes_base),
      reduction);
}

Tensor free_to_change(const Tensor& result, Reduction reduction) {
  const bool is_saved = !is_sum(reduction) && (requires_grad(result) || is_transforming());
  return is_saved ? result.clone() : result;
}

Reduction reduction_named(const char* op, std::string_view name, ScalarType dtype) {
  TM_CHECK(name == "sum" || name == "mean" || name == "amax" || name == "amin", op,
           ": reduce must be one of sum, mean, amax, amin, not '", name, "'");
  const Reduction reduction = name == "sum"    ? Reduction::kSum
                              : name == "mean" ? Reduction::kMean
                              : name == "amax" ? Reduction::kMax
                                               : Reduction::kMin;
  TM_CHECK(is_sum(reduction) || !at::isComplexType(dtype), op, ": complex numbers have no ", name);
  const bool only_sums = dtype == at::kUInt64 || c10::isFloat8Type(dtype);
  TM_CHECK(reduction == Reduction::kSum || !only_sums, op, ": ", name, " does not take dtype ",
           dtype, "; convert the values first");
  return reduction;
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_reduce(Tensor? values, Tensor? weights, Tensor? base, SymInt size, "
                   "int reduction, bool includes_base, " TM_LINKS_SCHEMA ") -> Tensor",
                   as_reduce<reduce_kernel>, as_reduce<reduce_autograd>);
  define_primitive(library,
                   "_dot(Tensor by_group, Tensor by_source, " TM_LINKS_SCHEMA ") -> Tensor",
                   as_dot<dot_kernel>, as_dot<dot_autograd>);
}

#undef TM_LINKS_SCHEMA

}  // namespace torchmask
