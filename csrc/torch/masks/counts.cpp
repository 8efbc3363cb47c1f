// Checks a merge's values against the counts of its masks, which are on the device.
#include <c10/util/accumulate.h>

#include "primitives.h"

namespace torchmask {
namespace {

// For the error message alone, so speed does not matter.
at::DimVector first_uncovered(const Tensor& packed, int64_t masks, at::IntArrayRef shape) {
  const Tensor host = packed.cpu();
  const int64_t numel = c10::multiply_integers(shape);
  int64_t position = 0;
  for (int64_t w = 0; position == 64 * w; ++w) {
    uint64_t covered = 0;
    for (int64_t k = 0; k < masks; ++k) covered |= packed_view(host, numel, k).words()[w];
    position += ~covered ? __builtin_ctzll(~covered) : 64;
  }
  at::DimVector coordinates(shape.size());
  for (int64_t d = shape.size() - 1; d >= 0; position /= shape[d--])
    coordinates[d] = position % shape[d];
  return coordinates;
}

}  // namespace

void check_enough(int64_t count, int64_t rows, int64_t inner) {
  if (count <= rows || inner == 0) return;
  TM_CHECK(inner != 1, "masked_scatter: the mask selects ", count,
           " elements, but source has only ", rows);
  TM_CHECK(false, "masked_scatter: the mask selects ", count, " rows of ", inner,
           " elements, but source fills only ", rows);
}

void check_one_each(int64_t count, int64_t rows) {
  TM_CHECK(count == rows, "masked_put: the mask selects ", count,
           " slices, so values must have that many or one, but has ", rows);
}

void enforce_counts(const Backend& backend, TensorList values, const Tensor& packed, int64_t dim,
                    at::IntArrayRef mask_shape, CountRule rule, bool check,
                    c10::function_ref<void()> meanwhile) {
  const int64_t masks = values.size(), numel = c10::multiply_integers(mask_shape);
  const int64_t inner = Axis(values[0].sizes(), dim, 1).inner;
  if (rule == kAnyCount || rule == kKnownEnough) return meanwhile();
  if (rule == kEnough && (values[0].size(dim) >= numel || inner == 0)) return meanwhile();
  int64_t given = 0;
  for (const Tensor& tensor : values) given += tensor.size(dim);
  // Once every count is exact, the values alone tell whether the masks cover the result.
  const bool covered = rule != kExactAndCovering || given == numel;

  if (!backend.raises(check)) {
    for (int64_t k = 0; k < masks; ++k) {
      const int64_t size = values[k].size(dim);
      const job::AssertCount job{&packed_view(packed, numel, k).count(), rule == kEnough ? 0 : size,
                                 covered ? size : -1};
      backend.run(&job);
    }
    return meanwhile();
  }

  const auto counts = backend.read_counts(&packed_view(packed, numel).count(),
                                          PackedMask::buffer_size(numel), masks, meanwhile);
  if (rule == kEnough) return check_enough(counts[0], given, inner);
  if (rule == kOneEach) return check_one_each(counts[0], given);
  for (int64_t k = 0; k < masks; ++k) {
    TM_CHECK(counts[k] == values[k].size(dim), "unmask: masks[", k, "] wins ", counts[k],
             " positions, but values[", k, "] has ", values[k].size(dim), " slices along dim ",
             dim);
  }
  if (covered) return;
  const at::DimVector position = first_uncovered(packed, masks, mask_shape);
  TM_CHECK(false, "unmask: no mask covers position ",
           position.size() == 1 ? c10::str(position[0]) : c10::str(at::IntArrayRef(position)),
           "; pass default= to fill such positions");
}

}  // namespace torchmask
