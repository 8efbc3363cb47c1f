// The C interface of the CUDA library. That library knows nothing of torch, so one build of it
// serves every release. Its host lends it a stream and scratch memory with each job.
#pragma once

#include <stddef.h>
#include <stdint.h>

extern "C" {

struct TorchmaskQueue {
  void* stream;  // A cudaStream_t of the current device.
  // Memory that stays valid for the kernels of this job, or null if there is none.
  void* (*allocate)(void* context, size_t bytes);
  void* context;
};

struct TorchmaskCuda {
  // TORCHMASK_ABI, which the build sets to a hash of this folder. Both sides must agree on it.
  uint64_t version;
  // Enqueues a job, and never waits. `kind` is its place in job::AnyJob. Returns null, or an error
  // that lasts until this thread's next call.
  const char* (*run)(size_t kind, const void* job, const TorchmaskQueue* queue);
  bool (*is_capturing)(void* stream);
  bool (*has_dropout_product)();  // On the current device.
};

__attribute__((visibility("default"))) const TorchmaskCuda* torchmask_cuda();
}
