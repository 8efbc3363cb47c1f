// Maps from an element's place in a walk over a tensor to its offset: in memory, in a packed mask
// or in the random stream.
#pragma once

#include "arithmetic.h"

namespace torchmask {

// Evenly spaced elements: from a given one to the end of the innermost dim.
struct Run {
  int64_t offset;
  int64_t stride;
  int64_t length;
};

// Any sizes and strides. Dims that continue one another are merged as they are added.
struct Layout {
  static constexpr int kMaxDims = 16;  // Five layouts must fit a kernel's 4 KiB of parameters.

  int rank = 1;
  Divider sizes[kMaxDims];  // Innermost first.
  int64_t strides[kMaxDims];

  Layout() {
    sizes[0] = Divider(1);
    strides[0] = 1;
  }

  // Returns false if there is no room for the dim.
  [[nodiscard]] bool add_outer_dim(int64_t size, int64_t stride) {
    if (size <= 1) return true;
    const int last = rank - 1;
    const int64_t extent = sizes[last].value();
    if (extent == 1) strides[last] = stride;
    if (stride == extent * strides[last]) {
      sizes[last] = Divider(extent * size);
      return true;
    }
    if (rank == kMaxDims) return false;
    sizes[rank] = Divider(size);
    strides[rank++] = stride;
    return true;
  }

  TM_INLINE bool is_flat() const { return rank == 1 && strides[0] == 1; }

  TM_INLINE Run run(int64_t i) const {
    if (rank == 1) return {i * strides[0], strides[0], sizes[0].value() - i};
    auto split = sizes[0].divide(i);
    Run run{split.remainder * strides[0], strides[0], sizes[0].value() - split.remainder};
    TM_UNROLL(1)
    for (int d = 1; d < rank - 1; ++d) {
      split = sizes[d].divide(split.quotient);
      run.offset += split.remainder * strides[d];
    }
    run.offset += split.quotient * strides[rank - 1];
    return run;
  }

  // The greatest offset that the walk reaches.
  int64_t last_offset() const {
    int64_t offset = 0;
    for (int d = 0; d < rank; ++d) offset += (sizes[d].value() - 1) * strides[d];
    return offset;
  }
};

// A flat Layout as a type, so that kernels for contiguous tensors carry no index arithmetic.
struct Flat {
  Flat() = default;
  explicit Flat(const Layout&) {}
  TM_INLINE Run run(int64_t i) const { return {i, 1, INT64_MAX}; }
};

// A tensor's elements. A null `data` is an operand that was left out.
struct View {
  void* data = nullptr;
  Layout layout;
};

// The bits of elements [i, i + count) of a walk, count <= 32, the first in the lowest place.
// `source(offset, n)` gives the n bits from an offset, and anything above them.
template <class Source>
TM_INLINE uint32_t read_bits(const Layout& layout, int64_t i, int count, const Source& source) {
  uint32_t bits = 0;
  TM_UNROLL(1)
  for (int done = 0; done < count;) {
    const Run run = layout.run(i + done);
    const int n = run.stride > 1 ? 1 : lesser<int64_t>(count - done, run.length);
    const uint32_t found = source(run.offset, run.stride == 0 ? 1 : n);
    const uint32_t spread = run.stride == 0 ? 0u - (found & 1) : found;
    bits |= (spread & low_bits(n)) << done;
    done += n;
  }
  return bits;
}

}  // namespace torchmask
