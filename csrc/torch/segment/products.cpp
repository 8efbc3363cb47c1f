#include "products.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include "derivative.h"

namespace torchmask {
namespace {

using Maybe = const OptionalTensor&;
using Lists = const c10::List<OptionalTensor>&;

// The dispatcher takes no struct, so these operators end with the fields of an Edges. The message's
// tensors stay out of the list, where torch would not resolve a negated view.
constexpr char kEdgesSchema[] =
    "Tensor?[] ends, int message, Tensor? by_group, Tensor? by_source, Tensor? by_member, "
    "float negative_slope, bool is_reversed) -> Tensor";

template <class... First>
class OverEdges {
 public:
  explicit OverEdges(const char* name) : op_(name) {}

  Tensor operator()(First... first, const Edges& edges) const {
    const auto& [groups, sources, m] = edges;
    const c10::List<OptionalTensor> ends{if_defined(groups.ids), if_defined(groups.sort),
                                         if_defined(sources.ids), if_defined(sources.sort)};
    return op_(first..., ends, m.kind, if_defined(m.by_group), if_defined(m.by_source),
               if_defined(m.by_member), m.negative_slope, m.is_reversed);
  }

  // A kernel for this operator, from a function that takes the edges whole.
  template <auto Function>
  static Tensor kernel(First... first, Lists ends, int64_t kind, Maybe by_group, Maybe by_source,
                       Maybe by_member, double slope, bool is_reversed) {
    const auto list = [&](int k) { return or_undefined(ends.get(k)); };
    const Message m{message::Kind(kind),
                    or_undefined(by_group),
                    or_undefined(by_source),
                    or_undefined(by_member),
                    slope,
                    is_reversed};
    return Function(first..., {{list(0), list(1)}, {list(2), list(3)}, m});
  }

 private:
  Operator<Tensor(First..., Lists, int64_t, Maybe, Maybe, Maybe, double, bool)> op_;
};

const OverEdges<Maybe, Maybe, SymInt, int64_t> spmm_op("_spmm");
const OverEdges<Maybe, const Tensor&, SymInt> sddmm_op("_sddmm");
const OverEdges<> relu_mask_op("_relu_mask");

// Edges as autograd saves them: their tensors, and then any others, in one list.
class SavedEdges {
 public:
  explicit SavedEdges(const Message& m)
      : numbers_{m.kind, {}, {}, {}, m.negative_slope, m.is_reversed} {}

  static Tensors list(const Edges& edges, TensorList others = {}) {
    const auto& [groups, sources, m] = edges;
    Tensors all{groups.ids, groups.sort, sources.ids, sources.sort,
                m.by_group, m.by_source, m.by_member};
    all.insert(all.end(), others.begin(), others.end());
    return all;
  }

  Edges edges(const Gradient& g) const {
    const Tensors& t = g.saved;
    Message m = numbers_;
    m.by_group = t[4], m.by_source = t[5], m.by_member = t[6];
    return {{t[0], t[1]}, {t[2], t[3]}, m};
  }

  static const Tensor& other(const Gradient& g, int k) { return g.saved[7 + k]; }

 private:
  Message numbers_;
};

// Heads of one element would get a thread each. As a Product, their weights are read in whole rows.
bool has_head_for_each_element(const Tensor& rows, int64_t heads, const Edges& edges) {
  return heads > 1 && heads == rows.size(2) && edges.message.kind == message::kWeighted &&
         rows.is_floating_point() && rows.scalar_type() == accumulator_of(rows.scalar_type());
}

// Each member is a group of its own, as in the gradient of a reduction that has no index.
void write_terms(const Backend& backend, const Tensor& model, Maybe values, Maybe weights,
                 const Edges& edges, const Tensor& output) {
  const ScalarType dtype = model.scalar_type();
  if (edges.sources.ids.defined() && !weights && edges.message.kind == message::kWeighted &&
      model.is_contiguous()) {
    const Tensor sources = edges.sources.ids.contiguous();
    return copy_rows_by(backend, model, Axis(model.sizes(), 1, 1),
                        resolved_indices(sources, model.size(1)), output);
  }
  const Tensor wide =
      reduced_as(dtype) == dtype ? output : allocate_like(output, reduced_as(dtype));
  Terms terms(dtype, model.size(0), model.size(2), or_undefined(values), edges,
              or_undefined(weights));
  const job::WriteTerms job{terms.each_member(output.size(1), 0, model.size(1), wide)};
  backend.run(&job);
  if (!wide.is_same(output)) output.copy_(wide);
}

// An int64 sum may overflow, so the terms are cut into limbs. With weights they are first written
// out, by a sum in which each member is a group of its own.
Tensor mean_of_int64(Tensor values, Maybe weights, Edges edges, const SymInt& size) {
  const int64_t members = edges.groups.ids.numel();
  if (weights) {
    const Ends alone{at::arange(members, edges.groups.ids.options())};
    values = spmm(values, *weights, {alone, std::exchange(edges.sources, {})}, members);
  }
  return mean_by_limbs(values, {}, members, [&](const Tensor& limb, const Tensor&) {
    return spmm(limb, {}, edges, size);
  });
}

Tensor spmm_kernel(Maybe values, Maybe weights, SymInt size, int64_t reduction,
                   const Edges& given) {
  const Tensor& model = values ? *values : given.message.by_source;
  const ScalarType dtype = model.scalar_type();
  Tensor output =
      allocate({model.sym_size(0), size, model.sym_size(2)},
               model.options().dtype(
                   given.message.kind == message::kTieCount ? accumulator_of(dtype) : dtype));
  if (output.is_meta() || output.numel() == 0) return output;
  if (weights && is_sum(Reduction(reduction)) &&
      has_head_for_each_element(model, weights->size(1), given))
    return spmm_kernel(values, {}, size, reduction,
                       {given.groups, given.sources, {message::kProduct, {}, {}, *weights}});
  if (dtype == at::kLong && Reduction(reduction) == Reduction::kMean)
    return mean_of_int64(model, weights, given, size);

  const Backend backend(output.device());
  const int64_t groups = output.size(1),
                members = given.groups.ids.defined() ? given.groups.ids.numel() : groups;
  const Edges edges = given.narrowed(members, greater(groups, model.size(1)));
  if (!edges.groups.ids.defined()) {
    write_terms(backend, model, values, weights, edges, output);
    return output;
  }
  Terms terms(dtype, model.size(0), model.size(2), or_undefined(values), edges,
              or_undefined(weights));
  SegmentPlan plan(backend, edges.groups.ids, edges.groups.sort, groups);
  terms.sort_lists(backend, plan);
  terms.spmm(backend, plan, Reduction(reduction), {}, false, output);
  return output;
}

// GATv2's scores have no factors, and one row of values.
Tensor sddmm_kernel(Maybe factors, const Tensor& given_values, SymInt heads, const Edges& given) {
  const Tensor& ids = (given.groups.ids.defined() ? given.groups : given.sources).ids;
  const ScalarType dtype = given_values.scalar_type();
  Tensor output =
      allocate({ids.sym_numel(), heads}, given_values.options().dtype(accumulator_of(dtype)));
  if (output.is_meta()) return output;
  const Tensor& by_group = factors ? *factors : given.message.by_group;
  const Tensor values = factors ? given_values : given_values.expand_as(given.message.by_source);
  if (output.numel() == 0 || by_group.numel() == 0 || values.numel() == 0) return output.zero_();

  const int64_t members = ids.numel(), groups = by_group.size(1), sources = values.size(1),
                inner = values.size(2);
  Edges edges = given.narrowed(members, std::max({groups, sources, 4 * inner}));
  const Backend backend(output.device());
  const bool has_no_sum = has_head_for_each_element(values, output.size(1), edges);
  if (has_no_sum) edges.message = {message::kProduct, by_group};
  Terms terms(dtype, 1, inner, values, edges, {}, has_no_sum ? 1 : output.size(1));
  const job::WriteTerms products{terms.each_member(members, groups, sources, output)};
  const job::Sddmm dots{products, terms.hold_rows(has_no_sum ? Tensor() : or_undefined(factors))};
  has_no_sum ? backend.run(&products) : backend.run(&dots);
  return output;
}

Tensor relu_mask_kernel(const Edges& edges) {
  const Tensor& values = edges.message.by_source;
  Tensor bits = allocate({edges.sources.ids.sym_numel(), (values.sym_size(2) + 7) / 8},
                         values.options().dtype(at::kByte));
  if (bits.is_meta() || bits.numel() == 0) return bits;
  Terms terms(values.scalar_type(), 1, values.size(2), {},
              edges.narrowed(bits.size(0), values.size(1)));
  const job::ReluMask job{terms.each_member(bits.size(0), 0, 0, bits)};
  Backend(bits.device()).run(&job);
  return bits;
}

// With the ReLU's slopes held fixed as bits, it is a sum of the values and a sum of the addends.
Tensor spmm_relu_autograd(const SymInt& size, const Edges& edges) {
  const Tensor &values = edges.message.by_source, &addends = edges.message.by_member;
  Edges masked{edges.groups, edges.sources, {message::kBitMask}};
  if (requires_grad({values, addends}) || has_tangent({values, addends})) {
    masked.message.by_member = relu_mask_op(
        {{}, {edges.sources.ids}, {message::kReluAdd, {}, values.detach(), addends.detach()}});
  }
  const auto of_addends = [](const Edges& edges) { return Edges{edges.groups, {}, edges.message}; };
  return differentiable(
      "SpmmRelu", {values, addends}, TensorList(SavedEdges::list(masked)),
      [&] { return spmm_op({}, {}, size, int64_t(Reduction::kSum), edges); },
      [&](const Tensors& t) {
        return spmm(t[0], {}, masked, size).add(spmm(t[1], {}, of_addends(masked), size));
      },
      [=, saved = SavedEdges(masked.message), rows = values.sym_size(1),
       members = addends.sym_size(1)](const Gradient& g) -> Tensors {
        const Tensor grad = g.of_result();
        return {g.wanted[0] ? spmm(grad, {}, saved.edges(g).reversed(), rows) : Tensor(),
                g.wanted[1] ? spmm(grad, {}, of_addends(saved.edges(g)).reversed(), members)
                            : Tensor()};
      });
}

// Only a Groups is reduced by more than a sum, so its offsets are there to count its members.
ReductionDerivative derivative_of(const Edges& edges, const SymInt& size, Reduction reduction,
                                  ScalarType dtype, const Reduced& at) {
  const auto count = [&](const Edges& counted) {
    if (counted.message.kind == message::kTieMask) return count_ties(counted, size);
    const Tensor& offsets = counted.groups.sort;
    return offsets.narrow_symint(0, 1, size)
        .sub(offsets.narrow_symint(0, 0, size))
        .unsqueeze(0)
        .unsqueeze(2);
  };
  return {edges, size, {reduction}, dtype, /*has_base=*/false, at, count};
}

Tensor spmm_autograd(Maybe given_values, Maybe given_weights, SymInt size, int64_t reduction,
                     const Edges& edges) {
  if (edges.message.kind == message::kReluAdd) return spmm_relu_autograd(size, edges);
  const Tensor values = or_undefined(given_values), weights = or_undefined(given_weights);
  const bool is_extreme = !is_sum(Reduction(reduction));
  const Tensors list =
      SavedEdges::list(edges, {is_extreme || requires_grad(weights) ? values : Tensor(),
                               is_extreme || requires_grad(values) ? weights : Tensor()});
  const int first_result = 0;
  Tensor result;
  return differentiable(
      "Spmm", {values, weights}, {list, c10::ArrayRef(&first_result, is_extreme ? 1 : 0)},
      [&] { return result = spmm_op(given_values, given_weights, size, reduction, edges); },
      [&](const Tensors& t) {
        return derivative_of(edges, size, Reduction(reduction), result.scalar_type(),
                             {values, weights, {}, result})
            .push_forward(t[0], has_tangent(weights) ? t[1] : Tensor(), {});
      },
      [=, saved = SavedEdges(edges.message),
       rows = values.defined() ? values.sym_size(1) : SymInt(0),
       heads = weights.defined() ? weights.sym_size(1) : SymInt(1)](const Gradient& g) -> Tensors {
        const Tensor grad = g.of_result();
        const Reduced at{
            saved.other(g, 0), saved.other(g, 1), {}, is_extreme ? saved.other(g, 2) : Tensor()};
        const Tensors grads =
            derivative_of(saved.edges(g), size, Reduction(reduction), grad.scalar_type(), at)
                .pull_back(grad, rows, heads, {g.wanted[0], g.wanted[1], false});
        return {grads[0], grads[1]};
      });
}

// With the slopes held fixed, GATv2's score is sddmm(vector * left, ones) + sddmm(ones, vector *
// right).
Tensor additive_scores_autograd(const Tensor& vector, const SymInt& heads, const Edges& edges) {
  const Tensor &left = edges.message.by_group, &right = edges.message.by_source;
  Edges slopes = edges;
  slopes.message.kind = message::kLeakySlope;
  return differentiable(
      "AdditiveScores", {left, right, vector}, TensorList(SavedEdges::list(slopes, vector)),
      [&] { return sddmm_op({}, vector, heads, edges); },
      [&](const Tensors& t) {
        const auto scaled = [&](int k, const Tensor& x) {
          return t[k].mul(primal_of(vector)).addcmul(primal_of(x), t[2]);
        };
        return sddmm(scaled(0, left), ones_like_rows(right), slopes, heads)
            .add(sddmm(ones_like_rows(left), scaled(1, right), slopes, heads));
      },
      [saved = SavedEdges(slopes.message)](const Gradient& g) -> Tensors {
        const Edges own = saved.edges(g);
        const Tensor &x = own.message.by_group, &y = own.message.by_source,
                     &row = saved.other(g, 0);
        const Tensor of_x = spmm(ones_like_rows(y), g.of_result(), own, x.sym_size(1)),
                     of_y = spmm(ones_like_rows(x), g.of_result(), own.reversed(), y.sym_size(1));
        return {g.wanted[0] ? of_x.mul(row) : Tensor(), g.wanted[1] ? of_y.mul(row) : Tensor(),
                g.wanted[2] ? x.mul(of_x).sum(1, true).add(y.mul(of_y).sum(1, true)) : Tensor()};
      });
}

Tensor sddmm_autograd(Maybe factors, const Tensor& values, SymInt heads, const Edges& edges) {
  if (!factors) return additive_scores_autograd(values, heads, edges);
  return differentiable(
      "Sddmm", {*factors, values}, TensorList(SavedEdges::list(edges, {*factors, values})),
      [&] { return sddmm_op(factors, values, heads, edges); },
      [&](const Tensors& t) {
        return sddmm(t[0], primal_of(values), edges, heads)
            .add(sddmm(primal_of(*factors), t[1], edges, heads));
      },
      [saved = SavedEdges(edges.message)](const Gradient& g) -> Tensors {
        const Tensor &a = saved.other(g, 0), &b = saved.other(g, 1), grad = g.of_result();
        return {g.wanted[0] ? spmm(b, grad, saved.edges(g), a.sym_size(1)) : Tensor(),
                g.wanted[1] ? spmm(a, grad, saved.edges(g).reversed(), b.sym_size(1)) : Tensor()};
      });
}

}  // namespace

Tensor spmm(const Tensor& values, const Tensor& weights, const Edges& edges, const SymInt& size,
            Reduction reduction) {
  return spmm_op(values, if_defined(weights), size, int64_t(reduction), edges);
}

Tensor count_ties(Edges edges, const SymInt& size) {
  edges.message.kind = message::kTieCount;
  return spmm_op({}, {}, size, int64_t(Reduction::kSum), edges);
}

Tensor sddmm(const Tensor& by_group, const Tensor& by_source, const Edges& edges,
             const SymInt& heads) {
  return sddmm_op(by_group, by_source, heads, edges);
}

Tensor additive_scores(const Tensor& by_group, const Tensor& by_source, const Tensor& vector,
                       const Edges& edges, const SymInt& heads, double negative_slope) {
  return sddmm_op(
      {}, vector, heads,
      {edges.groups, edges.sources, {message::kLeakyAdd, by_group, by_source, {}, negative_slope}});
}

Tensor spmm_relu(const Tensor& values, const Tensor& addends, const Edges& edges,
                 const SymInt& size) {
  return spmm_op({}, {}, size, int64_t(Reduction::kSum),
                 {edges.groups, edges.sources, {message::kReluAdd, {}, values, addends}});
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
  const auto schema = [](const char* start) { return c10::str(start, kEdgesSchema); };
  define_primitive(
      library,
      schema("_spmm(Tensor? values, Tensor? weights, SymInt size, int reduction, ").c_str(),
      spmm_op.kernel<spmm_kernel>, spmm_op.kernel<spmm_autograd>);
  define_primitive(library, schema("_sddmm(Tensor? factors, Tensor values, SymInt heads, ").c_str(),
                   sddmm_op.kernel<sddmm_kernel>, sddmm_op.kernel<sddmm_autograd>);
  define_primitive(library, schema("_relu_mask(").c_str(), relu_mask_op.kernel<relu_mask_kernel>);
}

}  // namespace torchmask
