// The functions that read by an index: take, index_select and embedding.
#include "../support/fill_value.h"
#include "primitives.h"

namespace torchmask {
namespace {

// torch's take counts a negative index from the end under "raise", and its other gathers refuse it.
IndexMode mode_named(std::string_view op, std::string_view name) {
  const IndexMode raise = op == "take" ? IndexMode::kRaise : IndexMode::kRaiseIfNegative;
  TM_CHECK_VALUE(name == "raise" || name == "clip" || name == "wrap" || name == "fill", op,
                 ": mode must be one of raise, clip, wrap, fill, not '", name, "'");
  return name == "raise"  ? raise
         : name == "clip" ? IndexMode::kClip
         : name == "wrap" ? IndexMode::kWrap
                          : IndexMode::kFill;
}

Tensor take(const Tensor& input, const Tensor& index, bool check, std::optional<int64_t> dim,
            std::string_view mode, const Scalar& number, const OptionalTensor& tensor) {
  const char* op = "take";
  check_dense(op, "input", input);
  const int64_t first = dim ? wrap_dim(op, input, *dim) : 0;
  const int64_t dims = dim ? lesser<int64_t>(1, input.dim()) : input.dim();
  const SymInt length = product(input.sym_sizes().slice(first, dims));
  const FillValue value(op, "fill_value", number, tensor, input);
  value.check_zero_dim(op, "fill_value");
  const Lookup lookup(op, "index", index, input, length, mode_named(op, mode), check);
  const Tensor result =
      gather(input, {lookup.index, lookup.mode, {first, dims}}, {op, check}, value.number);
  if (!value.tensor.defined()) return result;

  const Tensor outside = resolve(lookup.index, length, lookup.mode, false, op).eq(kNoRow);
  ShapeVector shape(index.sym_sizes());
  shape.append(input.dim() - first - dims, 1);
  return call("masked_fill", result, outside.view_symint(shape), kNone, 0, value.tensor);
}

Tensor take_groups(const Tensor& input, const Tensor& ids, const Tensor& sort, SymInt size,
                   OptionalDim dim) {
  const char* op = "take";
  check_dense(op, "input", input);
  const int64_t first = dim ? wrap_dim(op, input, *dim) : 0;
  const int64_t dims = dim ? lesser<int64_t>(1, input.dim()) : input.dim();
  check_covers(op, size, product(input.sym_sizes().slice(first, dims)));
  const auto prepared = [&](const Tensor& list) {
    return prepare_index(op, "index", list, input, false);
  };
  return gather(input, {prepared(ids), kResolved, {first, dims}, prepared(sort)}, {op});
}

Tensor index_select(const Tensor& input, int64_t dim, const Tensor& index, bool check) {
  const char* op = "index_select";
  check_dense(op, "input", input);
  dim = wrap_dim(op, input, dim);
  TM_CHECK_INDEX(index.dim() <= 1, op, ": index must be a vector, but has shape ",
                 index.sym_sizes());
  const int64_t dims = lesser<int64_t>(1, input.dim());
  TM_CHECK(dims == 1 || equal(index.sym_numel(), 1), op,
           ": a 0-dim input takes exactly one index, but got ", index.sym_numel());
  const Tensor shaped = index.dim() == dims ? index
                        : dims == 1         ? index.unsqueeze(0)
                                            : index.squeeze(0);
  const Lookup lookup(op, "index", shaped, input, product(input.sym_sizes().slice(dim, dims)),
                      IndexMode::kRaiseIfNegative, check);
  return gather(input, {lookup.index, lookup.mode, {dim, dims}}, {op, check});
}

Tensor embedding(const Tensor& index, const Tensor& weight, std::string_view mode, bool check,
                 OptionalSize padding, bool scale_grad_by_freq, bool sparse) {
  const char* op = "embedding";
  check_dense(op, "weight", weight);
  const Lookup lookup(op, "input", index, weight, weight.sym_size(0), mode_named(op, mode), check);
  return embed(weight, lookup.index, lookup.mode, check,
               padding ? padding->guard_int(__FILE__, __LINE__) : kNoRow, scale_grad_by_freq,
               sparse);
}

// The rows that an index names, for the parts of `op` that are written in Python.
Tensor rows_named(const Tensor& index, const Tensor& data, SymInt length, std::string_view mode,
                  bool check, const std::string& op) {
  const Lookup lookup(op.c_str(), "the index", index, data, length, mode_named(op, mode), check);
  return resolve(lookup.index, length, lookup.mode, check, op);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_function(library,
                  "take(Tensor input, Tensor index, bool check, int? dim=None, str mode=\"raise\", "
                  "Scalar number=0, "
                  "Tensor? tensor=None) -> Tensor",
                  take);
  define_function(
      library,
      "take_groups(Tensor input, Tensor ids, Tensor sort, SymInt size, int? dim) -> Tensor",
      take_groups);
  define_function(library,
                  "index_select(Tensor input, int dim, Tensor index, bool check) -> Tensor",
                  index_select);
  define_function(library,
                  "embedding(Tensor index, Tensor weight, str mode, bool check, SymInt? padding, "
                  "bool scale_grad_by_freq, bool sparse) -> Tensor",
                  embedding);
  define_function(
      library,
      "rows_named(Tensor index, Tensor data, SymInt length, str mode, bool check, str op) "
      "-> Tensor",
      rows_named);
}

}  // namespace torchmask
