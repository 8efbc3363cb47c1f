// What the CUDA library offers to the main one. It exports a single function, which returns a Gpu.
#pragma once

#include <ATen/core/Generator.h>

#include "../../core/jobs.h"

namespace torchmask {

// Every call concerns the current device and its current stream.
class Gpu {
 public:
  virtual void run(job::AnyJob job) const = 0;
  virtual void run(job::AnyGpuJob job) const = 0;
  virtual void wait() const = 0;
  virtual bool is_capturing() const = 0;
  virtual bool has_tf32() const = 0;
  // The number that a one-element randint over all of int64 would draw, without its launch.
  virtual int64_t draw_seed(const std::optional<at::Generator>& generator) const = 0;

 protected:
  ~Gpu() = default;
};

}  // namespace torchmask
