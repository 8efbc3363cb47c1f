// How a thread finds its Pairs. Adjacent lanes take adjacent ones. These kernels are bound by
// instructions, so offsets are 32 bits wide where they fit.
#pragma once

#include "../support/vector.cuh"

namespace torchmask::cuda {

template <class Int, int kBatch>
struct OwnPairs {
  static constexpr Int kNowhere = ~Int{0};

  // `table` lacks the axis until `find_rows`. Threads past the end repeat the last pair.
  Offsets<Int> at[kBatch];
  int64_t index[kBatch];

  // Starts the loads of the indices.
  __device__ explicit OwnPairs(const Pairs& pairs) : pairs_(pairs) {
    Int rest[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) rest[u] = lesser<Int>(number(u), pairs.numel - 1);
#pragma unroll 1
    for (int d = 0; d < pairs.ndim - 1; ++d) {
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const auto split = pairs.sizes[d].divide(rest[u]);
        at[u].advance(split.remainder, pairs.strides[d]);
        rest[u] = split.quotient;
      }
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) at[u].advance(rest[u], pairs.strides[pairs.ndim - 1]);
    pairs.indices.type == IndexType::kInt32 ? load_indices<int32_t>() : load_indices<int64_t>();
  }

  __device__ bool exists(int u) const { return number(u) < Int(pairs_.numel); }

  // Completes each offset in the table, or makes it kNowhere if there is no pair or no row.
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
      at[u].table = found[u] ? at[u].table + rest[u] * Int(axis.strides[axis.ndim - 1]) : kNowhere;
  }

 private:
  __device__ static Int number(int u) { return Int(vector_start<kBatch, 1>(0)) + u * kWarp; }

  template <class Index>
  __device__ void load_indices() {
#pragma unroll
    for (int u = 0; u < kBatch; ++u)
      index[u] = static_cast<const Index*>(pairs_.indices.data)[at[u].index];
  }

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
