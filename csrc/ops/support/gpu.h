// What the CUDA library offers to the main one. It exports a single function, which returns a Gpu.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>
#include <c10/util/FunctionRef.h>

#include "../../core/jobs.h"
#include "../../cuda/tuning.h"

namespace torchmask {

// Every call concerns the current device and its current stream.
class Gpu {
 public:
  virtual void run(job::AnyJob job) const = 0;
  virtual void run(job::AnyGpuJob job) const = 0;
  virtual c10::DataPtr allocate_pinned(size_t bytes) const = 0;
  // Calls `post`, which enqueues a kernel that overwrites each of the n negative numbers in
  // `mailbox` with a count. Returns or throws only once that kernel is done. Later work on the
  // stream may still be running.
  virtual void await_counts(const int64_t* mailbox, int64_t n,
                            c10::function_ref<void()> post) const = 0;
  virtual void synchronize() const = 0;
  virtual bool is_capturing() const = 0;
  virtual bool has_tf32() const = 0;
  // The number that a one-element randint over all of int64 would draw, without its launch.
  virtual int64_t draw_seed(const std::optional<at::Generator>& generator) const = 0;

 protected:
  ~Gpu() = default;
};

}  // namespace torchmask
