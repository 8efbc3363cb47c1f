// The CUDA back end's entry point, and what it asks of its host.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "../core/jobs.h"

namespace torchmask::cuda {

struct Queue {
  cudaStream_t stream;
  // Scratch memory, which stays valid for the kernels that this job enqueues.
  std::function<void*(size_t bytes)> allocate;

  template <class T>
  T* scratch(int64_t n) const {
    return static_cast<T*>(allocate(n * sizeof(T)));
  }
};

// Enqueues the job on the current device. Never waits.
template <class Job>
void run(const Job& job, const Queue& queue);

}  // namespace torchmask::cuda
