// The primitives over masks. A `packed` tensor is the int64 buffer of a core PackedMask.
#pragma once

#include "../support/backend.h"
#include "../support/checks.h"
#include "../support/memory.h"
#include "../support/shapes.h"
#include "../support/views.h"

namespace torchmask {

// Packs `mask`, broadcast to `shape`. With a `packed_shape`, it is itself packed.
extern const Operator<Tensor(const Tensor& mask, OptionalShape packed_shape, Shape shape)> pack;

// Packs mask k, minus the masks before it, into the k-th of consecutive buffers. Each mask is of
// bytes, or packed.
extern const Operator<Tensor(TensorList masks, Shape shape)> pack_exclusive;

extern const Operator<Tensor(const Tensor& packed, SymInt numel, const Tensor& positions)>
    count_before;

// Here and in `compress`, slots past the mask's count stay unwritten unless there is a `fill`.
// Without a `size`, the kernel reads the count with a host sync, so its tensors must not be fake,
// subclassed or under a transform.
extern const Operator<Tensor(const Tensor& packed, Shape shape, OptionalSize size,
                             std::optional<int64_t> fill, bool row_major)>
    positions;

// The mask covers `dims` dims of the input from `dim`.
extern const Operator<Tensor(const Tensor& input, const Tensor& packed, int64_t dim, int64_t dims,
                             OptionalSize size, const std::optional<Scalar>& fill)>
    compress;

// What a merge requires of the number of slices in each of its values, compared with its mask's
// count: nothing; at least as many, checked already; at least as many; exactly as many, for
// masked_put and for unmask; and that too with every position covered.
enum CountRule : int64_t { kAnyCount, kKnownEnough, kEnough, kOneEach, kExact, kExactAndCovering };

// The adjoint of `compress`, for any number of disjoint masks. `base` has the result's shape. With
// `adds`, the values of the only mask are added to it.
extern const Operator<Tensor(TensorList values, const Tensor& packed, const OptionalTensor& base,
                             const Scalar& fill, int64_t dim, Shape mask_shape, int64_t rule,
                             bool check, bool adds)>
    merge;

// `mask` is bytes of the input's shape, or packed with a `mask_shape` that broadcasts to it.
extern const Operator<Tensor(const Tensor& input, const Tensor& mask, Shape mask_shape,
                             const Scalar& number, const OptionalTensor& value, bool invert)>
    fill;

// These two are for a target that prepare_to_write has accepted.
void merge_in_place(const Tensor& target, const Tensor& values, const Tensor& packed, int64_t dim,
                    Shape mask_shape, CountRule rule, bool check, bool adds);
void fill_in_place(const Tensor& target, const Tensor& mask, Shape mask_shape, const Scalar& number,
                   const Tensor& value);

// Reads the count with a host sync. `packed` must not be fake, subclassed or under a transform.
int64_t wait_for_count(const Tensor& packed, c10::function_ref<void()> meanwhile = [] {});

// Shared by the kernels.

inline bool is_packed(const Tensor& mask) { return mask.scalar_type() == at::kLong; }

// The k-th of the masks in `packed`.
PackedMask packed_view(const Tensor& packed, int64_t numel, int64_t k = 0);
MaskView mask_view(const Tensor& mask, OptionalShape packed_shape, at::IntArrayRef shape,
                   at::IntArrayRef order = {});

// Whether to run the tile kernels, which move single elements. Otherwise the mask becomes a list of
// rows for a gather.
inline bool moves_by_tile(const Axis& axis, int64_t inner) {
  return inner == 1 && (axis.outer == 1 || axis.length >= PackedMask::kTile);
}

// Raises, or enqueues a device assertion, if the values break `rule`. It calls `meanwhile` before
// any host sync.
void enforce_counts(
    const Backend& backend, TensorList values, const Tensor& packed, int64_t dim,
    at::IntArrayRef mask_shape, CountRule rule, bool check,
    c10::function_ref<void()> meanwhile = [] {});
void check_enough(int64_t count, int64_t rows, int64_t inner);
void check_one_each(int64_t count, int64_t rows);

}  // namespace torchmask
