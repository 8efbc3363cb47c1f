// From what size on a route pays. `python -m bench routes` measures each route with and without
// these, on an H100 and on CPUs with AVX2 and AVX-512.
#pragma once

#include "switches.h"

namespace torchmask::routes {

// A call must move this many elements, in contiguous rows of this many bytes.
struct Threshold {
  int64_t elements, row_bytes;
};

struct Thresholds {
  Threshold cpu, cuda;
};

// Ops that count their mask, which torch does in several passes.
constexpr Thresholds kCountingMask{{1 << 13, 0}, {0, 0}};
// Writing whole rows by a mask, which takes torchmask more launches than writing elements does.
constexpr Thresholds kMaskedRows{{1 << 13, 0}, {1 << 24, 0}};
constexpr Thresholds kFill{{1 << 16, 0}, {1 << 26, 0}};
constexpr Thresholds kGather{{1 << 20, 0}, {1 << 20, 0}};
constexpr Thresholds kAlignedGather{{1 << 20, 0}, {1 << 22, 16}};
constexpr Thresholds kSum{{1 << 22, 16}, {1 << 26, 128}};
constexpr Thresholds kReduce{{1 << 22, 64}, {1 << 26, 128}};
// torch sorts for these too.
constexpr Thresholds kSortedSum{{1 << 20, 0}, {1 << 20, 0}};

// Whether the strides fall from the first dim to the last. The kernels go in that order.
inline bool is_row_major(const Tensor& tensor) {
  int64_t inner = 0;
  for (int64_t d = tensor.dim() - 1; d >= 0; --d) {
    if (tensor.size(d) == 1 || tensor.stride(d) == 0) continue;
    if (tensor.stride(d) < inner) return false;
    inner = tensor.stride(d);
  }
  return true;
}

inline bool suits_kernels(const Tensor& tensor) {
  return ignores_thresholds() || is_row_major(tensor);
}

// For a call that moves `elements` of `data`, in rows of `row` elements.
inline bool pays(const Thresholds& thresholds, const Tensor& data, int64_t elements,
                 int64_t row = 1) {
  const Threshold& least = data.is_cuda() ? thresholds.cuda : thresholds.cpu;
  if (data.numel() == 0 || elements == 0) return false;  // torch's rules for these vary by op.
  return ignores_thresholds() ||
         (elements >= least.elements && row * data.element_size() >= least.row_bytes &&
          suits_kernels(data));
}

}  // namespace torchmask::routes
