#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/FunctionRef.h>

#include "../../kernels/core/abi.h"
#include "../../kernels/core/jobs.h"
#include "../../kernels/cuda/tuning.h"

namespace torchmask {

// Runs jobs on one device, which is the current one for as long as this lives. It lends the kernels
// torch's threads, streams and memory.
class Backend {
 public:
  explicit Backend(c10::Device device);

  void run(job::AnyJob job) const;

  // Null on the CPU.
  const TorchmaskCuda* gpu() const { return gpu_; }

  // Whether a bad index or count is to be raised, at the price of a host sync on a GPU. If not, it
  // ends in a device assertion.
  bool raises(bool check) const { return !gpu_ || (check && !is_capturing()); }
  bool is_capturing() const { return gpu_ && gpu_->is_capturing(stream().native_handle()); }

  // Host memory that a kernel can write to: pinned memory, on a GPU.
  c10::DataPtr mailbox(size_t bytes) const;

  // Waits until the jobs so far are done. Those that `meanwhile` enqueues may run on.
  void wait(c10::function_ref<void()> meanwhile = {}) const;

  // Copies n counts that lie `stride` apart on the device to the host, with a host sync. The jobs
  // that `meanwhile` enqueues keep the GPU busy until they arrive.
  c10::SmallVector<int64_t, 8> read_counts(
      const int64_t* counts, int64_t stride, int64_t n,
      c10::function_ref<void()> meanwhile = [] {}) const;

 private:
  c10::Stream stream() const;

  c10::DeviceGuard guard_;
  const TorchmaskCuda* gpu_;
};

}  // namespace torchmask
