// From the index that a user gave to the Indices of a job, or to ids. Errors name the function
// `op`, and `mode` is an IndexMode.
//
// Ids are a vector of int32 or int64 that has been checked: each is a row, or kNoRow.
#pragma once

#include "backend.h"
#include "checks.h"
#include "memory.h"
#include "shapes.h"
#include "views.h"

namespace torchmask {

using OptionalDim = std::optional<int64_t>;

// The mode in which ids are read.
constexpr auto kResolved = static_cast<int64_t>(IndexMode::kFill);

// The int64 row that each index names on an axis of this length, or kNoRow.
Tensor resolve(const Tensor& index, const SymInt& length, int64_t mode, bool check,
               std::string_view op);

// The same as ids, for an index over a block of this shape. With `along`, the index is aligned
// as in torch.gather, and its values are coordinates on that dim.
extern const Operator<Tensor(const Tensor& index, Shape block, OptionalDim along, int64_t mode,
                             ScalarType dtype, bool check, std::string_view op)>
    to_ids;

// The narrowest dtype for the ids and the sort of these many members and groups. Sizes that a
// tracer leaves open get int64, since a guard on them would keep a program from being exported.
ScalarType id_dtype(const SymInt& members, const SymInt& size);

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
  const IndexType type = rows.scalar_type() == at::kInt ? IndexType::kInt32 : IndexType::kInt64;
  return {rows.const_data_ptr(), type, rows.numel(), IndexMode::kFill, Divider(length), nullptr};
}

// Copies rows of a contiguous table, as job::Gather does. `output` is contiguous and not empty.
void copy_rows_by(const Backend& backend, const Tensor& table, const Axis& axis,
                  const Indices& indices, const Tensor& output, const Constant& fill = {});

// A job's Indices, with the memory that holds them and receives a bad one.
class CheckedIndices {
 public:
  CheckedIndices(const Backend& backend, const Tensor& index, at::IntArrayRef block,
                 OptionalDim along, IndexMode mode, bool check);

  // Call these after the job has been enqueued. If bad indices are to be raised, the first call
  // syncs. The jobs that `meanwhile` enqueues keep the GPU busy.
  std::optional<std::string> find_bad_index(c10::function_ref<void()> meanwhile = {}) const;
  void raise_if_bad(std::string_view op, c10::function_ref<void()> meanwhile = {}) const;

  // The same, with a job that does nothing else.
  void check_all(std::string_view op, c10::function_ref<void()> meanwhile = {}) const;

  void check_not_empty(std::string_view op) const;

  // The indices without the mailbox, for a job that runs after check_all's and may outlive it. That
  // job skips a bad index in silence.
  Indices unreported() const;

  // Whether the ids that were made of them are sorted. It finds out only if a sort would take long,
  // and the check is going to sync anyway.
  bool are_known_sorted(const Tensor& ids) const;

  // Enqueues the job that makes ids of them.
  Tensor to_ids(ScalarType dtype) const;

  Indices indices;

 private:
  const Backend& backend_;
  Tensor index_;
  c10::DataPtr mailbox_;
  mutable bool has_waited_ = false;
};

}  // namespace torchmask
