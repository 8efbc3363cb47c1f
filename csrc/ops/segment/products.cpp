#include "products.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include "derivative.h"

namespace torchmask {
namespace {

// The dispatcher takes no struct, so operators end with the fields of an Edges.
#define TM_EDGES_SCHEMA                                                                \
  "Tensor? groups, Tensor? group_sort, Tensor? sources, Tensor? source_sort, Tensor? " \
  "slope_by_group, "                                                                   \
  "Tensor? slope_by_source, Tensor? slope_by_member, int slope_kind, float negative_slope"

using Maybe = const OptionalTensor&;

constexpr int kEdgeTensors = 7;

// Those of the edges, and then `more`.
Tensors tensors_of(const Edges& edges, TensorList more = {}) {
  const auto& [groups, sources, slopes] = edges;
  Tensors all{groups.ids,      groups.sort,      sources.ids,     sources.sort,
              slopes.by_group, slopes.by_source, slopes.by_member};
  all.insert(all.end(), more.begin(), more.end());
  return all;
}

Edges edges_in(const Tensors& t, int64_t slope_kind, double negative_slope) {
  return {{t[0], t[1]},
          {t[2], t[3]},
          {job::Slopes::Kind(slope_kind), t[4], t[5], t[6], negative_slope}};
}

template <class... First>
class OverEdges {
 public:
  explicit OverEdges(const char* name) : op_(name) {}

  Tensor operator()(First... first, const Edges& edges) const {
    const Tensors t = tensors_of(edges);
    return op_(first..., if_defined(t[0]), if_defined(t[1]), if_defined(t[2]), if_defined(t[3]),
               if_defined(t[4]), if_defined(t[5]), if_defined(t[6]), edges.slopes.kind,
               edges.slopes.negative_slope);
  }

  // A kernel for this operator, from a function that takes the edges whole.
  template <auto Function>
  static Tensor kernel(First... first, Maybe t0, Maybe t1, Maybe t2, Maybe t3, Maybe t4, Maybe t5,
                       Maybe t6, int64_t slope_kind, double negative_slope) {
    Tensors tensors;
    for (const OptionalTensor* each : {&t0, &t1, &t2, &t3, &t4, &t5, &t6})
      tensors.push_back(or_undefined(*each));
    return Function(first..., edges_in(tensors, slope_kind, negative_slope));
  }

 private:
  Operator<Tensor(First..., Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, int64_t, double)> op_;
};

// Without values, it counts ties, or sums the terms of the kind kRelu.
const OverEdges<Maybe, Maybe, Maybe, SymInt, int64_t, bool> spmm_op("_spmm");
// With `is_additive`, `by_source` is the vector of additive_scores, and the rows are the slopes'.
const OverEdges<const Tensor&, const Tensor&, SymInt, bool> sddmm_op("_sddmm");
const OverEdges<> relu_mask_op("_relu_mask");

// Heads of one element would get a thread each. As slopes, their factors are read in whole rows.
bool has_head_for_each_element(const Tensor& rows, int64_t heads, const Edges& edges) {
  return heads > 1 && heads == rows.size(2) && !edges.slopes.kind && rows.is_floating_point() &&
         rows.scalar_type() == accumulator_of(rows.scalar_type());
}

// Each member is a group of its own and needs no arithmetic, as in the gradient of a plain sum.
bool is_plain_gather(Maybe values, Maybe weights, const Edges& edges) {
  return !edges.groups.ids.defined() && edges.sources.ids.defined() && !weights &&
         !edges.slopes.kind && values->is_contiguous();
}

Tensor spmm_kernel(Maybe values, Maybe weights, Maybe base, SymInt size, int64_t reduction,
                   bool includes_base, const Edges& given) {
  const bool rectifies = given.slopes.kind == job::Slopes::kRelu;
  const Tensor& model = values      ? *values
                        : rectifies ? given.slopes.by_source
                                    : given.slopes.by_group;
  const ScalarType dtype = model.scalar_type();
  Tensor output =
      allocate({model.sym_size(0), size, model.sym_size(2)},
               model.options().dtype(values || rectifies ? dtype : accumulator_of(dtype)));
  if (output.is_meta() || output.numel() == 0) return output;
  if (weights && is_sum(Reduction(reduction)) &&
      has_head_for_each_element(model, weights->size(1), given)) {
    return spmm_kernel(values, {}, base, size, reduction, includes_base,
                       {given.groups, given.sources, {job::Slopes::kFactors, {}, {}, *weights}});
  }
  const Backend backend(output.device());
  const int64_t groups = output.size(1),
                members = given.groups.ids.defined() ? given.groups.ids.numel() : groups;
  const Edges edges = given.narrowed(members, greater(groups, model.size(1)));
  if (dtype == at::kLong && Reduction(reduction) == Reduction::kMean) {
    const auto sum = [&](const Tensor& terms, const Tensor& start) {
      return spmm_kernel(terms, {}, if_defined(start), size, int64_t(Reduction::kSum),
                         includes_base, {edges.groups, weights ? Ends{} : edges.sources});
    };
    // A product cannot be cut into limbs before it is made, as the sum of a group of its own.
    const Ends alone{at::arange(weights ? members : 0, edges.groups.ids.options())};
    const Tensor terms =
        weights ? spmm(*values, *weights, {alone, edges.sources}, members) : *values;
    return mean_by_limbs(terms, or_undefined(base), members, sum);
  }
  if (is_plain_gather(values, weights, edges)) {
    const Tensor sources = edges.sources.ids.contiguous();
    const SortParts sort(edges.sources.sort, model.size(1));
    copy_rows_by(backend, model, Axis(model.sizes(), 1, 1),
                 resolved_indices(sources, model.size(1)), output, {}, sort.order);
    return output;
  }
  Terms terms(dtype, model.size(0), model.size(2), or_undefined(values), edges,
              or_undefined(weights));
  if (!edges.groups.ids.defined()) {
    terms.sddmm(backend, job::Sddmm::kTerms, members, {}, output);
    return output;
  }
  SegmentPlan plan(backend, edges.groups.ids, edges.groups.sort, groups);
  terms.sort_lists(backend, plan);
  terms.spmm(backend, plan, Reduction(reduction), or_undefined(base), includes_base, output);
  return output;
}

Tensor sddmm_kernel(const Tensor& by_group, const Tensor& by_source, SymInt heads, bool is_additive,
                    const Edges& edges) {
  const Tensor& ids = (edges.groups.ids.defined() ? edges.groups : edges.sources).ids;
  const ScalarType dtype = by_source.scalar_type();
  Tensor output =
      allocate({ids.sym_numel(), heads}, by_source.options().dtype(accumulator_of(dtype)));
  if (output.is_meta()) return output;
  const Tensor values = is_additive ? by_source.expand_as(edges.slopes.by_source) : by_source;
  if (output.numel() == 0 || by_group.numel() == 0 || values.numel() == 0) return output.zero_();

  const int64_t members = ids.numel(), inner = values.size(2);
  Edges narrow = edges.narrowed(members, greater(by_group.size(1), values.size(1)));
  const Backend backend(output.device());
  if (has_head_for_each_element(values, output.size(1), edges)) {
    narrow.slopes = {job::Slopes::kFactors, by_group};
    Terms(dtype, 1, inner, values, narrow)
        .sddmm(backend, job::Sddmm::kTerms, members, by_group, output);
    return output;
  }
  const int64_t parts =
      ceil_div(inner / output.size(1) * (by_source.is_complex() ? 2 : 1), job::Sddmm::kPartWidth);
  const Tensor dots = parts == 1 ? output : allocate({members, heads, parts}, output.options());
  Terms(dtype, 1, inner, values, narrow, {}, output.size(1))
      .sddmm(backend, is_additive ? job::Sddmm::kAdditive : job::Sddmm::kDot, members, by_group,
             dots);
  return parts == 1 ? output : dots.sum(2);
}

Tensor relu_mask_kernel(const Edges& edges) {
  const Tensor& values = edges.slopes.by_source;
  Tensor bits = allocate({edges.sources.ids.sym_numel(), (values.sym_size(2) + 7) / 8},
                         values.options().dtype(at::kByte));
  if (bits.is_meta() || bits.numel() == 0) return bits;
  Terms(values.scalar_type(), 1, values.size(2), {}, edges.narrowed(bits.size(0), values.size(1)))
      .write_relu_mask(Backend(bits.device()), bits);
  return bits;
}

// With its slopes held fixed as bits, it is a sum of the values and a sum of the addends.
Tensor spmm_relu_autograd(const SymInt& size, const Edges& edges) {
  const Tensor &values = edges.slopes.by_source, &addends = edges.slopes.by_member;
  Edges masked{edges.groups, edges.sources, {job::Slopes::kBits}};
  if (requires_grad({values, addends}) || has_tangent({values, addends})) {
    masked.slopes.by_member = relu_mask_op(
        {{}, {edges.sources.ids}, {job::Slopes::kRelu, {}, values.detach(), addends.detach()}});
  }
  const auto of_addends = [](const Edges& edges) { return Edges{edges.groups, {}, edges.slopes}; };
  const Tensors saved = tensors_of(masked);
  return differentiable(
      "SpmmRelu", {values, addends}, TensorList(saved),
      [&] { return spmm_op({}, {}, {}, size, int64_t(Reduction::kSum), false, edges); },
      [&](const Tensors& t) {
        return spmm(t[0], {}, masked, size).add(spmm(t[1], {}, of_addends(masked), size));
      },
      [=, rows = values.sym_size(1), members = addends.sym_size(1)](const Gradient& g) -> Tensors {
        const Edges own = edges_in(g.saved, job::Slopes::kBits, 0);
        const Tensor grad = g.of_result();
        return {g.wanted[0] ? spmm(grad, {}, own.reversed(), rows) : Tensor(),
                g.wanted[1] ? spmm(grad, {}, of_addends(own).reversed(), members) : Tensor()};
      });
}

Tensor spmm_autograd(Maybe given_values, Maybe given_weights, Maybe given_base, SymInt size,
                     int64_t reduction, bool includes_base, const Edges& edges) {
  if (edges.slopes.kind == job::Slopes::kRelu) return spmm_relu_autograd(size, edges);
  const Tensor values = or_undefined(given_values), weights = or_undefined(given_weights),
               base = or_undefined(given_base);
  const Combination how{Reduction(reduction), includes_base};
  const bool is_extreme = !is_sum(how.reduction);
  const auto derivative = [=, has_base = base.defined()](const Edges& edges, ScalarType dtype,
                                                         const Reduced& at) {
    // Only a Groups is reduced by more than a sum, and it has offsets.
    return ReductionDerivative(edges, size, how, dtype, has_base, at, [&](const Edges& counted) {
      if (counted.slopes.kind) return count_ties(counted, size);
      const Tensor& offsets = counted.groups.sort;
      return offsets.narrow_symint(0, 1, size)
          .sub(offsets.narrow_symint(0, 0, size))
          .unsqueeze(0)
          .unsqueeze(2);
    });
  };
  const Tensors saved = tensors_of(edges, {is_extreme || requires_grad(weights) ? values : Tensor(),
                                           is_extreme || requires_grad(values) ? weights : Tensor(),
                                           is_extreme && includes_base ? base : Tensor()});
  const int first_result = 0;
  Tensor result;
  return differentiable(
      "Spmm", {values, weights, base}, {saved, c10::ArrayRef(&first_result, is_extreme ? 1 : 0)},
      [&] {
        return result = spmm_op(given_values, given_weights, given_base, size, reduction,
                                includes_base, edges);
      },
      [&](const Tensors& t) {
        return derivative(edges, result.scalar_type(), {values, weights, base, result})
            .push_forward(t[0], has_tangent(weights) ? t[1] : Tensor(), t[2]);
      },
      [=, rows = values.defined() ? values.sym_size(1) : SymInt(0),
       heads = weights.defined() ? weights.sym_size(1) : SymInt(1), kind = edges.slopes.kind,
       slope = edges.slopes.negative_slope](const Gradient& g) {
        const Tensor *own = &g.saved[kEdgeTensors], grad = g.of_result();
        return derivative(edges_in(g.saved, kind, slope), grad.scalar_type(),
                          {own[0], own[1], own[2], is_extreme ? own[3] : Tensor()})
            .pull_back(grad, rows, heads, {g.wanted[0], g.wanted[1], g.wanted[2]});
      });
}

Tensor sddmm_autograd(const Tensor& by_group, const Tensor& by_source, SymInt heads,
                      bool is_additive, const Edges& edges) {
  const Slopes& slopes = edges.slopes;
  const auto forward = [&] { return sddmm_op(by_group, by_source, heads, is_additive, edges); };
  const auto edges_of = [kind = slopes.kind, slope = slopes.negative_slope](const Gradient& g) {
    return edges_in(g.saved, kind, slope);
  };
  if (!is_additive) {
    const Tensors saved = tensors_of(edges, {by_group, by_source});
    return differentiable(
        "Sddmm", {by_group, by_source}, TensorList(saved), forward,
        [&](const Tensors& t) {
          return sddmm(t[0], primal_of(by_source), edges, heads)
              .add(sddmm(primal_of(by_group), t[1], edges, heads));
        },
        [=](const Gradient& g) -> Tensors {
          const Tensor &a = g.saved[kEdgeTensors], &b = g.saved[kEdgeTensors + 1];
          return {g.wanted[0] ? spmm(b, g.of_result(), edges_of(g), a.sym_size(1)) : Tensor(),
                  g.wanted[1] ? spmm(a, g.of_result(), edges_of(g).reversed(), b.sym_size(1))
                              : Tensor()};
        });
  }
  // With the slopes held fixed, a score is sddmm(vector * left, ones) + sddmm(ones, vector *
  // right).
  const Tensor &left = slopes.by_group, &right = slopes.by_source, &vector = by_source;
  const Tensors saved = tensors_of(edges, vector);
  return differentiable(
      "AdditiveScores", {left, right, vector}, TensorList(saved), forward,
      [&](const Tensors& t) {
        const auto scaled = [&](int k, const Tensor& x) {
          return t[k].mul(primal_of(vector)).addcmul(primal_of(x), t[2]);
        };
        return sddmm(scaled(0, left), ones_like_rows(right), edges, heads)
            .add(sddmm(ones_like_rows(left), scaled(1, right), edges, heads));
      },
      [=](const Gradient& g) -> Tensors {
        const Edges own = edges_of(g);
        const Tensor &x = own.slopes.by_group, &y = own.slopes.by_source,
                     &row = g.saved[kEdgeTensors];
        const Tensor of_x = spmm(ones_like_rows(y), g.of_result(), own, x.sym_size(1)),
                     of_y = spmm(ones_like_rows(x), g.of_result(), own.reversed(), y.sym_size(1));
        return {g.wanted[0] ? of_x.mul(row) : Tensor(), g.wanted[1] ? of_y.mul(row) : Tensor(),
                g.wanted[2] ? x.mul(of_x).sum(1, true).add(y.mul(of_y).sum(1, true)) : Tensor()};
      });
}

}  // namespace

Tensor spmm(const Tensor& values, const Tensor& weights, const Edges& edges, const SymInt& size,
            Combination how, const Tensor& base) {
  return spmm_op(values, if_defined(weights), if_defined(base), size, int64_t(how.reduction),
                 how.includes_base, edges);
}

Tensor count_ties(const Edges& edges, const SymInt& size) {
  return spmm_op({}, {}, {}, size, int64_t(Reduction::kSum), false, edges);
}

Tensor sddmm(const Tensor& by_group, const Tensor& by_source, const Edges& edges,
             const SymInt& heads) {
  return sddmm_op(by_group, by_source, heads, false, edges);
}

Tensor additive_scores(const Tensor& by_group, const Tensor& by_source, const Tensor& vector,
                       const Edges& edges, const SymInt& heads, double negative_slope) {
  return sddmm_op(by_group, vector, heads, true,
                  {edges.groups,
                   edges.sources,
                   {job::Slopes::kLeakyRelu, by_group, by_source, {}, negative_slope}});
}

Tensor spmm_relu(const Tensor& values, const Tensor& addends, const Edges& edges,
                 const SymInt& size) {
  return spmm_op({}, {}, {}, size, int64_t(Reduction::kSum), false,
                 {edges.groups, edges.sources, {job::Slopes::kRelu, {}, values, addends}});
}

Tensor ones_like_rows(const Tensor& rows) {
  return at::ones_symint(rows.sym_size(2), rows.options()).expand_symint(rows.sym_sizes());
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
                   "_spmm(Tensor? values, Tensor? weights, Tensor? base, SymInt size, "
                   "int reduction, bool includes_base, " TM_EDGES_SCHEMA ") -> Tensor",
                   spmm_op.kernel<spmm_kernel>, spmm_op.kernel<spmm_autograd>);
  define_primitive(
      library,
      "_sddmm(Tensor by_group, Tensor by_source, SymInt heads, bool is_additive, " TM_EDGES_SCHEMA
      ") -> Tensor",
      sddmm_op.kernel<sddmm_kernel>, sddmm_op.kernel<sddmm_autograd>);
  define_primitive(library, "_relu_mask(" TM_EDGES_SCHEMA ") -> Tensor",
                   relu_mask_op.kernel<relu_mask_kernel>);
}

#undef TM_EDGES_SCHEMA

}  // namespace torchmask
