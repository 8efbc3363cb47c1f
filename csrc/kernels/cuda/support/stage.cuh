// Moving a span of any alignment through shared memory in whole vectors.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "vector.cuh"

namespace torchmask::cuda {

// How many elements `p` lies past a 16-byte boundary. Staging a span that far into an aligned
// buffer lets both sides of the copy use whole vectors.
template <class T>
__device__ int misalignment_of(const T* p) {
  return reinterpret_cast<uintptr_t>(p) % 16 / sizeof(T);
}

// A warp starts an asynchronous copy of values[first, first + count) to `stage`
// in shared memory, as the aligned vectors that contain them. Returns the first value's place in
// `stage`. A vector that crosses either end of the `total` values is copied element by element.
template <class T>
__device__ int stage_values(const T* values, int64_t total, int64_t first, int count, T* stage) {
  constexpr int N = kPerVector<T>;
  const int misalignment = misalignment_of(values + first);
#pragma unroll 1
  for (int k = lane() * N; k < misalignment + count; k += kWarp * N) {
    const int64_t i = first - misalignment + k;
    if (i >= 0 && i + N <= total) {
      __pipeline_memcpy_async(stage + k, values + i, 16);
    } else {
#pragma unroll 1
      for (int e = i < 0 ? -i : 0; e < overlap(i, N, total); ++e) stage[k + e] = values[i + e];
    }
  }
  return misalignment;
}

}  // namespace torchmask::cuda
