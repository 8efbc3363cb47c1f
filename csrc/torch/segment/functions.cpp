// The functions that make and use a Groups, which arrives as its ids, their sort and its size.
#include <ATen/ops/_unsafe_view.h>

#include "products.h"

namespace torchmask {
namespace {

void check_vector(const char* op, const char* name, const Tensor& tensor) {
  TM_CHECK(tensor.dim() == 1, op, ": ", name, " must be a vector, but has shape ",
           tensor.sym_sizes());
}

// Python sees this dtype, so it must be the same under a tracer and when the trace runs. An
// exported program can have no guard on its sizes, and asks for `wide`.
ScalarType stored_dtype(const SymInt& members, const SymInt& size, bool wide) {
  const auto fits = [](const SymInt& n) { return TORCH_GUARD_OR_FALSE(n.sym_lt(INT32_MAX)); };
  return !wide && fits(members) && fits(size) ? at::kInt : at::kLong;
}

std::tuple<Tensor, Tensor> groups(const Tensor& ids, SymInt size, bool wide, bool check) {
  const char* op = "Groups";
  const Tensor index = prepare_index(op, "ids", ids, ids, false);
  check_vector(op, "ids", ids);
  check_sizes(op, "size", size);
  return group_by_ids(index, size, stored_dtype(ids.sym_numel(), size, wide), check);
}

std::tuple<Tensor, Tensor> groups_from_offsets(const Tensor& offsets, SymInt length, bool wide,
                                               bool check, const std::string& op) {
  Tensor index = prepare_index(op.c_str(), "offsets", offsets, offsets, false);
  if (index.scalar_type() == at::kUInt64) index = index.to(at::kLong);
  check_vector(op.c_str(), "offsets", offsets);
  TM_SYM_CHECK(offsets.sym_numel().sym_ge(1), op, ": offsets must hold at least the first, 0");
  check_sizes(op.c_str(), "length", length);
  return group_by_offsets(index, length, stored_dtype(length, offsets.sym_numel(), wide), check,
                          op);
}

Ends on_device_of(const char* op, const char* name, const Tensor& ids, const Tensor& sort,
                  const Tensor& data) {
  return {prepare_index(op, name, ids, data, false), prepare_index(op, name, sort, data, false)};
}

// An index into the rows of `data`. It is a Groups if it has a sort and a size. With a size alone,
// it is ids for that many rows.
Ends ends_in(const char* op, const char* name, const Tensor& data, const Tensor& index,
             const OptionalTensor& sort, const OptionalSize& size, const SymInt& members,
             bool check) {
  const SymInt rows = data.sym_size(0);
  check_vector(op, name, index);
  TM_CHECK(equal(index.sym_numel(), members), op, ": ", name, " must name a row for each of the ",
           members, " members, but has ", index.sym_numel());
  if (size) check_covers(op, *size, rows);
  if (sort) return on_device_of(op, name, index, *sort, data);
  const int64_t mode = size ? kResolved : int64_t(IndexMode::kRaiseIfNegative);
  return {to_ids(prepare_index(op, name, index, data, false), rows, {}, mode,
                 id_dtype(members, rows), check, op)};
}

void check_has_rows(const char* op, const char* name, const Tensor& tensor,
                    const OptionalSize& members = {}) {
  TM_CHECK(tensor.dim() >= 1, op, ": ", name, " must have a dim of rows, but is 0-dim");
  TM_CHECK(!members || equal(tensor.sym_size(0), *members), op, ": ", name,
           " must have a row for each of the ", *members, " members, but has shape ",
           tensor.sym_sizes());
}

Tensor as_rows(const Tensor& tensor) {
  return tensor.reshape_symint({1, tensor.sym_size(0), product(tensor.sym_sizes().slice(1))});
}

// As [members, heads], in the dtype in which sums of `terms` are kept.
Tensor by_member_and_head(const Tensor& numbers, const Tensor& terms) {
  const Tensor wide = numbers.to(accumulator_of(terms.scalar_type()));
  if (wide.dim() == 2) return wide;
  return wide.reshape_symint({wide.sym_size(0), product(wide.sym_sizes().slice(1))});
}

// Checks the weights. Returns the dims of the values, with those along which the weights vary
// first: in that order, the weights are one number for each head of a row.
at::DimVector heads_first(const char* op, const Tensor& weights, const Tensor& values,
                          const SymInt& members) {
  check_same_device(op, "weights", weights, values);
  const ScalarType accumulator = accumulator_of(values.scalar_type());
  TM_CHECK(c10::canCast(weights.scalar_type(), accumulator), op, ": weights must be ",
           accumulator == at::kLong ? "integers, as the values are" : "real", ", but have dtype ",
           weights.scalar_type());
  bool fits =
      weights.dim() >= 1 && weights.dim() <= values.dim() && equal(weights.sym_size(0), members);
  at::DimVector order{0}, broadcast;
  for (int64_t d = 1; fits && d < values.dim(); ++d) {
    const bool varies = d < weights.dim() && !surely_equal(weights.sym_size(d), 1);
    (varies ? order : broadcast).push_back(d);
    fits = !varies || equal(weights.sym_size(d), values.sym_size(d));
  }
  TM_CHECK(fits, op, ": weights must have a row for each of the ", members,
           " members, which lines up with the leading dims of a row of values, of shape ",
           values.sym_sizes().slice(1), ", but has shape ", weights.sym_sizes());
  order.append(broadcast);
  return order;
}

Tensor aggregate(const Tensor& given, const Tensor& ids, const Tensor& sort, SymInt size,
                 std::string_view reduce_name, const OptionalTensor& weights, bool check,
                 const OptionalTensor& index, const OptionalTensor& index_sort,
                 OptionalSize index_size) {
  const char* op = "aggregate";
  const SymInt members = ids.sym_numel();
  check_dense(op, "values", given);
  check_has_rows(op, "values", given, index ? OptionalSize() : members);
  const Reduction reduction = reduction_named(op, reduce_name, given.scalar_type());
  const at::DimVector order = weights ? heads_first(op, *weights, given, members) : at::DimVector();
  const bool permutes = !std::is_sorted(order.begin(), order.end());
  const Tensor values = permutes ? given.permute(order) : given;
  const Tensor by_head = weights ? by_member_and_head(*weights, given) : Tensor();

  Edges edges{on_device_of(op, "groups", ids, sort, values)};
  if (index)
    edges.sources = ends_in(op, "index", values, *index, index_sort, index_size, members, check);
  Tensor rows = as_rows(values);
  // Weights for each element are fast only beside values of their own dtype.
  const bool widens = weights && weights->dim() > 1 && is_sum(reduction) &&
                      rows.is_floating_point() &&
                      surely_equal(by_head.sym_size(1), rows.sym_size(2));
  if (widens) rows = rows.to(by_head.scalar_type());
  const Tensor reduced = free_to_change(spmm(rows, by_head, edges, size, reduction), reduction);
  const Tensor result = at::_unsafe_view_symint(widens ? reduced.to(given.scalar_type()) : reduced,
                                                replace_dims(values.sym_sizes(), 0, 1, size));
  if (!permutes) return result;
  at::DimVector inverse(order.size());
  for (size_t d = 0; d < order.size(); ++d) inverse[order[d]] = d;
  return result.permute(inverse).clone(at::MemoryFormat::Contiguous);
}

// With a `vector`, it is GATv2's (vector * leaky_relu(left[i] + right[j])).sum(-1).
Tensor edge_dot(const Tensor& left, const Tensor& right, const Tensor& left_index,
                const OptionalTensor& left_sort, OptionalSize left_size, const Tensor& right_index,
                const OptionalTensor& right_sort, OptionalSize right_size, bool check,
                const OptionalTensor& vector, double negative_slope) {
  const char* op = "edge_dot";
  check_real(op, "left", left);
  check_real(op, "right", right);
  check_same_device(op, "right", right, left);
  TM_CHECK(left.dim() >= 2 && right.dim() == left.dim(), op,
           ": left and right must have the same number of dims, and at least two, but have shapes ",
           left.sym_sizes(), " and ", right.sym_sizes());
  const ShapeVector row = broadcast(op, "a row of left", left.sym_sizes().slice(1), "one of right",
                                    right.sym_sizes().slice(1));
  const SymInt members = left_index.sym_numel();
  const Edges edges{
      ends_in(op, "left_index", left, left_index, left_sort, left_size, members, check),
      ends_in(op, "right_index", right, right_index, right_sort, right_size, members, check)};

  ScalarType dtype = c10::promoteTypes(left.scalar_type(), right.scalar_type());
  if (vector) dtype = c10::promoteTypes(dtype, vector->scalar_type());
  const auto rows_of = [&](const Tensor& tensor, const SymInt& rows) {
    return as_rows(expand_to(tensor.to(dtype), replace_dims(row, 0, 0, rows)));
  };
  const Tensor by_group = rows_of(left, left.sym_size(0)),
               by_source = rows_of(right, right.sym_size(0));
  const Shape heads = Shape(row).slice(0, row.size() - 1);
  const Tensor dots = vector ? additive_scores(by_group, by_source, rows_of(*vector, 1), edges,
                                               product(heads), negative_slope)
                             : sddmm(by_group, by_source, edges, product(heads));
  return at::_unsafe_view_symint(dots.to(dtype), replace_dims(heads, 0, 0, members));
}

// Row g sums relu(values[index[j]] + addends[j]) over the members j of group g.
Tensor aggregate_relu(const Tensor& values, const Tensor& addends, const Tensor& ids,
                      const Tensor& sort, SymInt size, bool check, const Tensor& index,
                      const OptionalTensor& index_sort, OptionalSize index_size) {
  const char* op = "aggregate_relu";
  const SymInt members = ids.sym_numel();
  check_real(op, "values", values);
  check_has_rows(op, "values", values);
  check_same_device(op, "addends", addends, values);
  const ShapeVector shape = replace_dims(values.sym_sizes(), 0, 1, members);
  TM_CHECK(equal(addends.sym_sizes(), shape), op, ": addends must have shape ", Shape(shape),
           ", but has ", addends.sym_sizes());
  check_real(op, "addends", addends);
  const ScalarType dtype = c10::promoteTypes(values.scalar_type(), addends.scalar_type());
  const Edges edges{on_device_of(op, "groups", ids, sort, values),
                    ends_in(op, "index", values, index, index_sort, index_size, members, check)};
  return at::_unsafe_view_symint(
      spmm_relu(as_rows(values.to(dtype)), as_rows(addends.to(dtype)), edges, size),
      replace_dims(shape, 0, 1, size));
}

Tensor softmax(const Tensor& scores, const Tensor& ids, const Tensor& sort, SymInt size) {
  const char* op = "segment_softmax";
  check_real(op, "scores", scores);
  check_has_rows(op, "scores", scores, ids.sym_numel());
  const Tensor wide = by_member_and_head(scores, scores);
  const Tensor result = segment_softmax(wide, on_device_of(op, "groups", ids, sort, scores), size);
  // Autograd has saved the result, and only a true view lets it notice a write.
  return result.to(scores.scalar_type()).view_symint(scores.sym_sizes());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_function(library,
                  "Groups(Tensor ids, SymInt size, bool wide, bool check) -> (Tensor, Tensor)",
                  groups);
  define_function(library,
                  "from_offsets(Tensor offsets, SymInt length, bool wide, bool check, str op) -> "
                  "(Tensor, Tensor)",
                  groups_from_offsets);
  define_function(library,
                  "aggregate(Tensor values, Tensor ids, Tensor sort, SymInt size, str reduce, "
                  "Tensor? weights, bool check, Tensor? index=None, Tensor? index_sort=None, "
                  "SymInt? index_size=None) -> Tensor",
                  aggregate);
  define_function(library,
                  "edge_dot(Tensor left, Tensor right, Tensor left_index, Tensor? left_sort, "
                  "SymInt? left_size, Tensor right_index, Tensor? right_sort, SymInt? right_size, "
                  "bool check, Tensor? vector=None, float negative_slope=0.) -> Tensor",
                  edge_dot);
  define_function(
      library,
      "aggregate_relu(Tensor values, Tensor addends, Tensor ids, Tensor sort, SymInt size, bool "
      "check, Tensor index, Tensor? index_sort, SymInt? index_size) -> Tensor",
      aggregate_relu);
  define_function(library,
                  "segment_softmax(Tensor scores, Tensor ids, Tensor sort, SymInt size) -> Tensor",
                  softmax);
}

}  // namespace torchmask
