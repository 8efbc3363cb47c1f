#pragma once

#include <stdexcept>
#include <string>

#include "../run.h"
#include "../tuning.h"

namespace torchmask::cuda {

using tuning::kThreads;
constexpr int kWarp = 32;
constexpr int kWarps = kThreads / kWarp;

// Stands for no offset.
template <class Offset>
constexpr Offset kNowhere = ~Offset{0};

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  if (status == cudaErrorNoKernelImageForDevice) {
    throw std::runtime_error(
        "torchmask has no kernels for this GPU: it needs compute capability 7.5 or later");
  }
  throw std::runtime_error(std::string("torchmask: CUDA error: ") + cudaGetErrorString(status));
}

inline int multiprocessors() {
  int device = 0, count = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

template <int kBlockThreads = kThreads, int kSharedBytes = 0, class... Parameters,
          class... Arguments>
void launch(const Queue& queue, void (*kernel)(Parameters...), int64_t blocks,
            const Arguments&... arguments) {
  if (blocks > INT32_MAX) throw std::runtime_error("torchmask: too many elements for one launch");
  kernel<<<static_cast<unsigned>(blocks), kBlockThreads, kSharedBytes, queue.stream>>>(
      arguments...);
  check(cudaGetLastError());
}

__device__ inline int lane() { return threadIdx.x % kWarp; }
__device__ inline int warp() { return threadIdx.x / kWarp; }
__device__ inline int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t grid_warp() { return static_cast<uint64_t>(grid_thread()) / kWarp; }

// The first element of a thread's u-th vector, when each thread has kVectors vectors of N elements.
// For each u, a warp's vectors are adjacent, so its accesses coalesce.
template <int kVectors, int N>
__device__ int64_t vector_start(int u) {
  return ((grid_warp() * kVectors + u) * kWarp + lane()) * N;
}

}  // namespace torchmask::cuda
