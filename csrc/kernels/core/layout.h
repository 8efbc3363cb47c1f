// A Layout maps an element's index in iteration order to an offset: in memory, in a packed mask or
// in the random stream.
#pragma once

#include "arithmetic.h"

namespace torchmask {

// The evenly spaced elements from a given one to the end of the innermost dim.
struct Run {
  int64_t offset;
  int64_t stride;
  int64_t length;
};

// Arbitrary sizes and strides. A dim is merged with the one inside it when the two are contiguous
// together.
struct Layout {
  static constexpr int kMaxDims = 16;  // Five layouts must fit a kernel's 4 KiB of parameters.

  int64_t numel = 1;  // An upper bound.
  int ndim = 1;
  Divider sizes[kMaxDims];  // Innermost first.
  int64_t strides[kMaxDims];

  Layout() {
    sizes[0] = Divider(1);
    strides[0] = 1;
  }

  // Returns false if there is no room for the dim.
  [[nodiscard]] bool add_outer_dim(int64_t size, int64_t stride) {
    if (size <= 1) return true;
    numel *= size;
    const int last = ndim - 1;
    const int64_t extent = sizes[last].value();
    if (extent == 1) strides[last] = stride;
    if (stride == extent * strides[last]) {
      sizes[last] = Divider(extent * size);
      return true;
    }
    if (ndim == kMaxDims) return false;
    sizes[ndim] = Divider(size);
    strides[ndim++] = stride;
    return true;
  }

  TM_INLINE bool is_flat() const { return ndim == 1 && strides[0] == 1; }

  template <class Int = int64_t>
  TM_INLINE Run run(int64_t i) const {
    if (ndim == 1) return {i * strides[0], strides[0], sizes[0].value() - i};
    auto split = sizes[0].divide(Int(i));
    Run run{split.remainder * strides[0], strides[0], sizes[0].value() - split.remainder};
    TM_UNROLL(1)
    for (int d = 1; d < ndim - 1; ++d) {
      split = sizes[d].divide(split.quotient);
      run.offset += split.remainder * strides[d];
    }
    run.offset += split.quotient * strides[ndim - 1];
    return run;
  }

  TM_INLINE int64_t offset(int64_t i) const {
#ifdef __CUDA_ARCH__
    if (ndim > 1 && numel <= INT32_MAX) return run<uint32_t>(i).offset;
#endif
    return run(i).offset;
  }

  // The elements of the `count` innermost dims.
  int64_t inner_size(int count) const {
    return count == 0 ? 1 : sizes[count - 1].value() * inner_size(count - 1);
  }

  // Without those dims.
  Layout outer_dims(int count) const {
    Layout rest;
    rest.numel = numel;
    rest.ndim = ndim - count;
    for (int d = count; d < ndim; ++d)
      rest.sizes[d - count] = sizes[d], rest.strides[d - count] = strides[d];
    return rest;
  }

  // The greatest offset of any element.
  int64_t last_offset() const {
    int64_t offset = 0;
    for (int d = 0; d < ndim; ++d) offset += (sizes[d].value() - 1) * strides[d];
    return offset;
  }
};

// Stands in for a contiguous Layout, so that kernels for contiguous tensors compile to no index
// arithmetic.
struct Flat {
  Flat() = default;
  explicit Flat(const Layout&) {}
  TM_INLINE Run run(int64_t i) const { return {i, 1, INT64_MAX}; }
  TM_INLINE int64_t offset(int64_t i) const { return i; }
};

// A tensor's elements. A null `data` is an operand that was left out.
struct View {
  void* data = nullptr;
  Layout layout;
};

// One bit for each of elements [i, i + count), with element i in bit 0. They must fit a Word.
// `source(offset, n)` must return the n bits that start at an offset; its higher bits are ignored.
template <class Word = uint32_t, class Source>
TM_INLINE Word read_bits(const Layout& layout, int64_t i, int count, const Source& source) {
  Word bits = 0;
  TM_UNROLL(1)
  for (int done = 0; done < count;) {
    const Run run = layout.run(i + done);
    const int n = run.stride > 1 ? 1 : lesser<int64_t>(count - done, run.length);
    const Word found = source(run.offset, run.stride == 0 ? 1 : n);
    const Word spread = run.stride == 0 ? 0 - (found & 1) : found;
    bits |= (spread & Word((uint64_t{1} << n) - 1)) << done;
    done += n;
  }
  return bits;
}

}  // namespace torchmask
