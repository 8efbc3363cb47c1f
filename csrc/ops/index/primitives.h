#pragma once

#include "../support/backend.h"
#include "../support/checks.h"
#include "../support/memory.h"
#include "../support/shapes.h"
#include "../support/views.h"

namespace torchmask {

// Errors name the function `op`. `mode` is an IndexMode.

// The int64 row that each index names on an axis of this length, or kNoRow.
extern const Operator<Tensor(const Tensor& index, SymInt length, int64_t mode, bool check,
                             std::string_view op)>
    resolve;

// The index, int32 or int64, runs over `dims` dims of the input from `dim` and takes their place.
extern const Operator<Tensor(const Tensor& input, const Tensor& index, int64_t dim, int64_t dims,
                             int64_t mode, const Scalar& fill, bool check, std::string_view op)>
    gather;

Tensor gather_kernel(const Tensor& input, const Tensor& index, int64_t dim, int64_t dims,
                     int64_t mode, const Scalar& fill, bool check, std::string_view op);

// The adjoint of `gather`, whose input had `shape`.
extern const Operator<Tensor(const Tensor& input, const Tensor& index, Shape shape, int64_t dim,
                             int64_t dims, int64_t mode, bool deterministic)>
    sum_rows;

// A gather of rows with embedding's gradient. `padding` is a row or kNoRow.
extern const Operator<Tensor(const Tensor& weight, const Tensor& index, int64_t mode, bool check,
                             int64_t padding, bool scale_grad_by_freq, bool sparse)>
    embed;

// Checks an index, and brings it to the device of `data` and to one of the IndexTypes.
Tensor prepare_index(const char* op, const char* name, const Tensor& index, const Tensor& data,
                     bool may_float);

// Indices that have been resolved already: each is a row of an axis of this length, or kNoRow.
inline Indices resolved_indices(const Tensor& rows, int64_t length) {
  return {rows.const_data_ptr(), IndexType::kInt64, rows.numel(),
          IndexMode::kFill,      Divider(length),   nullptr};
}

// A job's Indices, with the memory that holds them and receives a bad one.
class CheckedIndices {
 public:
  CheckedIndices(const Backend& backend, const Tensor& index, int64_t length, IndexMode mode,
                 bool check);

  // Call after the job has been enqueued. If bad indices are to be raised, this syncs and returns
  // one, if any.
  std::optional<std::string> find_bad_index(c10::function_ref<void()> meanwhile = [] {}) const;

  Indices indices;

 private:
  const Backend& backend_;
  Tensor index_, mailbox_;
};

}  // namespace torchmask
