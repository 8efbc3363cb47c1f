// Ties the CUDA kernels to torch's streams, memory and generators.
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>

#include "../cuda/run.h"
#include "support/gpu.h"

namespace torchmask {
namespace {

template <class Variant>
void enqueue(Variant job) {
  // The allocator hands freed memory only to later work on the same stream.
  std::vector<c10::DataPtr> scratch;
  const cuda::Queue queue{
      c10::cuda::getCurrentCUDAStream(), [&](size_t bytes) {
        return scratch.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
      }};
  std::visit([&](auto* specific) { cuda::run(*specific, queue); }, job);
}

class CudaGpu final : public Gpu {
  void run(job::AnyJob job) const override { enqueue(job); }
  void run(job::AnyGpuJob job) const override { enqueue(job); }

  c10::DataPtr allocate_pinned(size_t bytes) const override {
    return at::getHostAllocator(at::kCUDA)->allocate(bytes);
  }

  void synchronize() const override { c10::cuda::getCurrentCUDAStream().synchronize(); }

  // Watching the mailbox answers sooner than the driver does, and lets later work run on.
  void await_counts(const int64_t* mailbox, int64_t n,
                    c10::function_ref<void()> post) const override {
    constexpr int kLooksPerQuery = 1 << 16;  // A stream that has failed will never post.
    try {
      c10::cuda::warn_or_error_on_sync();
      post();
    } catch (...) {
      cudaStreamSynchronize(c10::cuda::getCurrentCUDAStream());
      throw;
    }
    for (int64_t k = 0, looks = 1; k < n; ++looks) {
      k += __atomic_load_n(mailbox + k, __ATOMIC_ACQUIRE) >= 0;
      if (looks % kLooksPerQuery == 0 && c10::cuda::getCurrentCUDAStream().query()) return;
    }
  }

  bool is_capturing() const override {
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }

  bool has_tf32() const override {
    int major = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor,
                                          c10::cuda::current_device()));
    return major >= 8;
  }

  int64_t draw_seed(const std::optional<at::Generator>& generator) const override {
    auto* source = at::get_generator_or_default<at::CUDAGeneratorImpl>(
        generator, at::cuda::detail::getDefaultCUDAGenerator());
    const std::lock_guard<std::mutex> lock(source->mutex_);
    const at::PhiloxCudaState state = source->philox_cuda_state(4);
    const Philox random(state.seed_.val, state.offset_.val / 4, 0);
    const uint64_t bits = uint64_t{random.word[0]} << 32 | random.word[1];
    return bits % UINT64_MAX + static_cast<uint64_t>(INT64_MIN);
  }
};

}  // namespace
}  // namespace torchmask

extern "C" __attribute__((visibility("default"))) const torchmask::Gpu* torchmask_gpu() {
  static const torchmask::CudaGpu gpu;
  return &gpu;
}
