// The functions that make and use a Groups, which arrives as its ids, their sort and its size.
#include <ATen/ops/_unsafe_view.h>

#include "reduce.h"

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

Side on_device_of(const char* op, const char* name, const Tensor& ids, const Tensor& sort,
                  const Tensor& data) {
  return {prepare_index(op, name, ids, data, false), prepare_index(op, name, sort, data, false)};
}

void check_covers(const char* op, const SymInt& size, const SymInt& rows) {
  TM_CHECK(equal(size, rows), op,
           ": a Groups that serves as an index must have a group for each of the ", rows,
           " rows that it reads from, but its size is ", size);
}

Tensor take_groups(const Tensor& input, const Tensor& ids, const Tensor& sort, SymInt size,
                   OptionalDim dim) {
  const char* op = "take";
  check_dense(op, "input", input);
  const int64_t first = dim ? wrap_dim(op, input, *dim) : 0;
  const int64_t dims = dim ? lesser<int64_t>(1, input.dim()) : input.dim();
  check_covers(op, size, product(input.sym_sizes().slice(first, dims)));
  const Side index = on_device_of(op, "index", ids, sort, input);
  return gather(input, index.ids, index.sort, first, dims, {}, kResolved, 0, false, op);
}

Tensor prepare_weights(const char* op, const Tensor& weights, const Tensor& values,
                       const SymInt& members) {
  check_same_device(op, "weights", weights, values);
  TM_CHECK(weights.dim() == 1 && equal(weights.sym_size(0), members), op,
           ": weights must have one number for each of the ", members, " members, but has shape ",
           weights.sym_sizes());
  const ScalarType accumulator = accumulator_of(values.scalar_type());
  TM_CHECK(c10::canCast(weights.scalar_type(), accumulator), op, ": weights must be ",
           accumulator == at::kLong ? "integers, as the values are" : "real", ", but have dtype ",
           weights.scalar_type());
  return weights.to(accumulator);
}

// `index` is a Groups if it has a sort and a size. With a size alone, it is ids for that many rows.
Tensor aggregate(const Tensor& values, const Tensor& ids, const Tensor& sort, SymInt size,
                 std::string_view reduce_name, const OptionalTensor& weights, bool check,
                 const OptionalTensor& index, const OptionalTensor& index_sort,
                 OptionalSize index_size) {
  const char* op = "aggregate";
  check_dense(op, "values", values);
  TM_CHECK(values.dim() >= 1, op, ": values must have a dim of rows, but is 0-dim");
  const Reduction reduction = reduction_named(op, reduce_name, values.scalar_type());
  const SymInt members = ids.sym_numel(), rows = values.sym_size(0);
  const Tensor scales = weights ? prepare_weights(op, *weights, values, members) : Tensor();

  Links links{on_device_of(op, "groups", ids, sort, values)};
  if (index) {
    check_vector(op, "index", *index);
    TM_CHECK(equal(index->sym_numel(), members), op, ": index must name a row for each of the ",
             members, " members, but has ", index->sym_numel());
    if (index_size) check_covers(op, *index_size, rows);
    links.sources =
        index_sort ? on_device_of(op, "index", *index, *index_sort, values)
                   : Side{to_ids(
                         prepare_index(op, "index", *index, values, false), rows, {},
                         index_size ? kResolved : static_cast<int64_t>(IndexMode::kRaiseIfNegative),
                         id_dtype(members, rows), check, op)};
  } else {
    TM_CHECK(equal(rows, members), op, ": values must have a row for each of the ", members,
             " members, but has shape ", values.sym_sizes());
  }
  const Tensor matrix = values.reshape_symint({1, rows, product(values.sym_sizes().slice(1))});
  return at::_unsafe_view_symint(reduce(matrix, scales, links, size, reduction),
                                 replace_dims(values.sym_sizes(), 0, 1, size));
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
  define_function(
      library,
      "take_groups(Tensor input, Tensor ids, Tensor sort, SymInt size, int? dim) -> Tensor",
      take_groups);
  define_function(library,
                  "aggregate(Tensor values, Tensor ids, Tensor sort, SymInt size, str reduce, "
                  "Tensor? weights, bool check, Tensor? index=None, Tensor? index_sort=None, "
                  "SymInt? index_size=None) -> Tensor",
                  aggregate);
}

}  // namespace torchmask
