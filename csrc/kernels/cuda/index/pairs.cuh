// How a thread finds its Pairs. Adjacent lanes take adjacent ones. These kernels are bound by
// instructions, so offsets are 32 bits wide where they fit.
#pragma once

#include "../support/vector.cuh"

namespace torchmask::cuda {

// The offsets and the indices of the pairs with these numbers.
template <class Int, int kBatch>
struct SomePairs {
  Offsets<Int> at[kBatch];
  int64_t index[kBatch];

  SomePairs() = default;
  __device__ SomePairs(const Pairs& pairs, Int (&numbers)[kBatch]) {
#pragma unroll 1
    for (int d = 0; d < pairs.ndim - 1; ++d) {
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const auto split = pairs.sizes[d].divide(numbers[u]);
        at[u].advance(split.remainder, pairs.strides[d]);
        numbers[u] = split.quotient;
      }
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) at[u].advance(numbers[u], pairs.strides[pairs.ndim - 1]);
    pairs.indices.type == IndexType::kInt32
        ? load_indices(static_cast<const int32_t*>(pairs.indices.data))
        : load_indices(static_cast<const int64_t*>(pairs.indices.data));
  }

 private:
  template <class Index>
  __device__ void load_indices(const Index* data) {
#pragma unroll
    for (int u = 0; u < kBatch; ++u) index[u] = data[at[u].index];
  }
};

// A thread's pairs, in a grid that has kBatch of them for each thread. Threads past the end repeat
// the last pair.
template <class Int, int kBatch>
struct OwnPairs : SomePairs<Int, kBatch> {
  using Base = SomePairs<Int, kBatch>;
  using Base::at, Base::index;

  __device__ explicit OwnPairs(const Pairs& pairs) : pairs_(pairs) {
    Int numbers[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) numbers[u] = lesser<Int>(number(u), pairs.numel - 1);
    Base::operator=(Base(pairs, numbers));
  }

  __device__ bool exists(int u) const { return number(u) < Int(pairs_.numel); }

  // Adds the axis to each offset in the table, or makes it kNowhere if there is no pair or no row.
  __device__ void find_rows() {
    const Layout& axis = pairs_.axis;
    Int rest[kBatch];
    bool found[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int64_t position = pairs_.indices.resolve(index[u]);
      found[u] = exists(u) && position != kNoRow;
      rest[u] = found[u] ? position : 0;
    }
#pragma unroll 1
    for (int d = 0; d < axis.ndim - 1; ++d) {
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const auto split = axis.sizes[d].divide(rest[u]);
        at[u].table += split.remainder * Int(axis.strides[d]);
        rest[u] = split.quotient;
      }
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u)
      at[u].table =
          found[u] ? at[u].table + rest[u] * Int(axis.strides[axis.ndim - 1]) : kNowhere<Int>;
  }

 private:
  __device__ static Int number(int u) { return Int(vector_start<kBatch, 1>(0)) + u * kWarp; }

  const Pairs& pairs_;
};

// Calls `body` with a value of the type that holds every offset.
template <class Body>
void with_offset_type(const Pairs& pairs, const Body& body) {
  const Offsets<> last = pairs.last_offsets();
  (pairs.numel | pairs.indices.axis.value() | last.member | last.table) <= INT32_MAX
      ? body(uint32_t{})
      : body(int64_t{});
}

}  // namespace torchmask::cuda
