// Moving a span of any alignment through shared memory in whole vectors.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "vector.cuh"

namespace torchmask::cuda {

// How many elements `p` lies past a 16-byte boundary. Staging a span that far into an aligned
// buffer lets both sides of the copy use whole vectors.
template <class T>
__device__ int lead_of(const T* p) {
  return reinterpret_cast<uintptr_t>(p) % 16 / sizeof(T);
}

// kCopiers adjacent threads start copying `count` of the `total` values to `stage`, as the whole
// vectors that hold them. Returns where in the stage the first will be. Only a vector that
// overhangs the tensor goes piecemeal.
template <int kCopiers, class T>
__device__ int stage_values(const T* values, int64_t total, int64_t first, int count, T* stage) {
  constexpr int N = kPerVector<T>;
  const int lead = lead_of(values + first);
#pragma unroll 1
  for (int k = threadIdx.x % kCopiers * N; k < lead + count; k += kCopiers * N) {
    const int64_t i = first - lead + k;
    if (i >= 0 && i + N <= total) {
      __pipeline_memcpy_async(stage + k, values + i, 16);
    } else {
#pragma unroll 1
      for (int e = i < 0 ? -i : 0; e < overlap(i, N, total); ++e) stage[k + e] = values[i + e];
    }
  }
  return lead;
}

}  // namespace torchmask::cuda
