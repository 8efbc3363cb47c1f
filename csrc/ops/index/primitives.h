// The primitives over indices. Errors name the function `op`, and `mode` is an IndexMode.
//
// An index runs over `dims` dims of a tensor from `dim`. With `along`, it has that many dims
// itself, and is aligned as in torch.gather: its values are coordinates on its dim `along`.
//
// Ids are a vector of int32 or int64 that has been checked: each is a row, or kNoRow. Their `sort`,
// of the same dtype, is what a Groups holds: size + 1 offsets, then the members in the order of
// their groups, then the ids in that order. Of ids that were sorted already, it is the offsets
// alone.
#pragma once

#include "../support/backend.h"
#include "../support/checks.h"
#include "../support/memory.h"
#include "../support/shapes.h"
#include "../support/views.h"

namespace torchmask {

using OptionalDim = std::optional<int64_t>;

// The dims that an index runs over.
struct Span {
  int64_t dim, dims = 1;
  OptionalDim along;
};

// The rows of a tensor that an index names.
struct Address {
  Tensor index;
  int64_t mode;
  Span span;
};

// A reduction skips the sort, where it may, if its rows are narrower than this. It decides which
// operators a compiler sees, so it is the same on every device.
constexpr int64_t kUnsortedRowBytes = 64;

// The mode in which ids are read.
constexpr auto kResolved = static_cast<int64_t>(IndexMode::kFill);

// The int64 row that each index names on an axis of this length, or kNoRow.
extern const Operator<Tensor(const Tensor& index, SymInt length, int64_t mode, bool check,
                             std::string_view op)>
    resolve;

// The same as ids, for an index over a block of this shape.
extern const Operator<Tensor(const Tensor& index, Shape block, OptionalDim along, int64_t mode,
                             ScalarType dtype, bool check, std::string_view op)>
    to_ids;

// The same for a vector, with kNoRow for each id that a later one repeats.
extern const Operator<Tensor(const Tensor& index, SymInt length, int64_t mode, ScalarType dtype,
                             bool check, std::string_view op)>
    last_ids;

// These two return ids and their sort.
extern const Operator<std::tuple<Tensor, Tensor>(const Tensor& index, SymInt size, ScalarType dtype,
                                                 bool check)>
    group_by_ids;
extern const Operator<std::tuple<Tensor, Tensor>(const Tensor& offsets, SymInt members,
                                                 ScalarType dtype, bool check, std::string_view op)>
    group_by_offsets;

// The index, int32 or int64, takes the place of the dims that it runs over.
extern const Operator<Tensor(const Tensor& input, const Tensor& index, const OptionalTensor& sort,
                             int64_t dim, int64_t dims, OptionalDim along, int64_t mode,
                             const Scalar& fill, bool check, std::string_view op)>
    gather;

Tensor gather_kernel(const Tensor& input, const Tensor& index, const OptionalTensor& sort,
                     int64_t dim, int64_t dims, OptionalDim along, int64_t mode, const Scalar& fill,
                     bool check, std::string_view op);

// `base` plus the adjoint of a `gather` whose input had `shape`.
extern const Operator<Tensor(const Tensor& input, const Tensor& index, const OptionalTensor& sort,
                             const OptionalTensor& base, Shape shape, int64_t dim, int64_t dims,
                             OptionalDim along, int64_t mode, bool deterministic, bool check,
                             std::string_view op)>
    sum_rows;

// The same for any Reduction. A row that no index names keeps the base's values.
extern const Operator<Tensor(const Tensor& input, const Tensor& index, const Tensor& base,
                             int64_t dim, int64_t dims, OptionalDim along, int64_t mode,
                             int64_t reduction, bool includes_base, bool check,
                             std::string_view op)>
    reduce_rows;

// A gather of rows with embedding's gradient. `padding` is a row or kNoRow.
extern const Operator<Tensor(const Tensor& weight, const Tensor& index, int64_t mode, bool check,
                             int64_t padding, bool scale_grad_by_freq, bool sparse)>
    embed;

// `base`, with slice j of `values` at row ids[j] along `dim`. No two ids name one row.
extern const Operator<Tensor(const Tensor& base, int64_t dim, const Tensor& ids,
                             const Tensor& values)>
    put_rows;

// These two are for a target that prepare_to_write has accepted.
void sum_rows_in_place(const Tensor& target, const Tensor& input, const Address& at,
                       bool deterministic, bool check, std::string_view op);
void put_rows_in_place(const Tensor& target, int64_t dim, const Tensor& ids, const Tensor& values);

// The narrowest dtype for the ids and the sort of these many members and groups. Sizes that a
// tracer leaves open get int64, since a guard on them would keep a program from being exported.
ScalarType id_dtype(const SymInt& members, const SymInt& size);

}  // namespace torchmask
