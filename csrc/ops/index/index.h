// From the index that a user gave to the Indices of a job.
#pragma once

#include "primitives.h"

namespace torchmask {

// Checks an index, and brings it to the device of `data` and to one of the IndexTypes.
Tensor prepare_index(const char* op, const char* name, const Tensor& index, const Tensor& data,
                     bool may_float);

// An int32 or int64 index for an axis of this length, and the mode to read it in.
struct Lookup {
  Lookup(const char* op, const char* name, const Tensor& given, const Tensor& data,
         const SymInt& length, IndexMode given_mode, bool check);

  Tensor index;
  int64_t mode;
};

// A 0-dim tensor counts as having one dim, as it does in torch.
int64_t wrap_dim(const char* op, const Tensor& input, int64_t dim);

// Of a contiguous int32 or int64 tensor, from its element `first`. Null if it is undefined.
Integers integers_of(const Tensor& tensor, int64_t first = 0);

// Indices that have been resolved already: each is a row of an axis of this length, or kNoRow.
inline Indices resolved_indices(const Tensor& rows, int64_t length) {
  return {rows.const_data_ptr(), IndexType::kInt64, rows.numel(),
          IndexMode::kFill,      Divider(length),   nullptr};
}

// A job's Indices, with the memory that holds them and receives a bad one.
class CheckedIndices {
 public:
  CheckedIndices(const Backend& backend, const Tensor& index, at::IntArrayRef block,
                 OptionalDim along, IndexMode mode, bool check);

  // Call these after the job has been enqueued. If bad indices are to be raised, they sync. The
  // jobs that `meanwhile` enqueues keep the GPU busy.
  std::optional<std::string> find_bad_index(c10::function_ref<void()> meanwhile = [] {}) const;
  void raise_if_bad(std::string_view op, c10::function_ref<void()> meanwhile = [] {}) const;

  // Enqueues the job that makes ids of them.
  Tensor to_ids(ScalarType dtype) const;

  Indices indices;

 private:
  const Backend& backend_;
  Tensor index_, mailbox_;
};

}  // namespace torchmask
