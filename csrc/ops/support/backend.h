#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "gpu.h"

namespace torchmask {

// Runs jobs on one device, which is the current one for as long as this lives.
class Backend {
 public:
  explicit Backend(c10::Device device);

  void run(job::AnyJob job) const;

  // Null on the CPU.
  const Gpu* gpu() const { return gpu_; }

  // Whether errors in values held by the device are to be waited for and raised. If not, they end
  // in a device assertion.
  bool raises(bool check) const { return !gpu_ || (check && !gpu_->is_capturing()); }

  // n int64s that both a job and the host can reach.
  at::Tensor mailbox(int64_t n) const;

  // Waits for n counts that lie `stride` apart on the device. The jobs of `meanwhile` keep a GPU
  // busy while the counts travel.
  c10::SmallVector<int64_t, 8> read_counts(
      const int64_t* counts, int64_t stride, int64_t n,
      c10::function_ref<void()> meanwhile = [] {}) const;

 private:
  c10::DeviceGuard guard_;
  const Gpu* gpu_;
};

}  // namespace torchmask
