// The CUDA back end's entry point, and what it asks of its host.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>

#include "../core/abi.h"
#include "../core/jobs.h"

namespace torchmask::cuda {

struct Queue {
  cudaStream_t stream;
  const TorchmaskQueue& host;

  // It stays valid for the kernels that this job enqueues.
  template <class T>
  T* scratch(int64_t n) const {
    void* memory = host.allocate(host.context, n * sizeof(T));
    return memory || n == 0 ? static_cast<T*>(memory) : throw std::bad_alloc();
  }
};

bool has_dropout_product();

// Enqueues the job on the current device. Never waits.
template <class Job>
void run(const Job& job, const Queue& queue);

}  // namespace torchmask::cuda
