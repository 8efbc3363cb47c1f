#include "backend.h"

#include <c10/core/CPUAllocator.h>
#include <torch/csrc/stable/c/shim.h>

#include "../../cpu/run.h"
#include "../../cpu/simd/simd.h"
#include "operator.h"

namespace torchmask {

// at::parallel_for is inline, so it would run on this compiler's OpenMP, which need not be torch's.
void cpu::parallel_for(int64_t n, int64_t grain,
                       const std::function<void(int64_t, int64_t)>& body) {
  // torch splits any range that exceeds the grain, even into halves below it.
  if (n < 2 * grain) return n > 0 ? body(0, n) : void();
  struct Loop {
    decltype(body) run;
    std::atomic<bool> has_failed{false};
    std::exception_ptr error;  // The C interface would keep only the fact of a failure.
  } loop{body};
  const auto run_range = [](int64_t begin, int64_t end, void* context) {
    Loop& own = *static_cast<Loop*>(context);
    try {
      own.run(begin, end);
    } catch (...) {
      if (!own.has_failed.exchange(true)) own.error = std::current_exception();
    }
  };
  TORCH_INTERNAL_ASSERT(torch_parallel_for(0, n, grain, run_range, &loop) == AOTI_TORCH_SUCCESS);
  if (loop.error) std::rethrow_exception(loop.error);
}

namespace {

// Python builds and loads the CUDA library on demand, and answers with the address of its Gpu.
const Gpu* load_gpu() {
  static const Operator<int64_t()> gpu_address("_gpu_address");
  static std::atomic<const Gpu*> loaded{nullptr};
  if (!loaded) {
    // The load is no part of the user's program: keep it from modes and transforms.
    const c10::impl::ForceDispatchKeyGuard unobserved(c10::default_included_set,
                                                      c10::default_excluded_set);
    loaded = reinterpret_cast<const Gpu*>(gpu_address());
  }
  return loaded;
}

}  // namespace

Backend::Backend(c10::Device device)
    : guard_(device), gpu_(device.is_cuda() ? load_gpu() : nullptr) {}

void Backend::run(job::AnyJob job) const {
  if (gpu_) return gpu_->run(job);
  std::visit([](auto* specific) { cpu::run(*specific); }, job);
}

c10::DataPtr Backend::mailbox(size_t bytes) const {
  return gpu_ ? gpu_->allocate_pinned(bytes) : c10::GetCPUAllocator()->allocate(bytes);
}

void Backend::wait(c10::function_ref<void()> meanwhile) const {
  if (meanwhile) {
    read_counts(nullptr, 0, 1, meanwhile);
  } else if (gpu_) {
    gpu_->synchronize();
  }
}

c10::SmallVector<int64_t, 8> Backend::read_counts(const int64_t* counts, int64_t stride, int64_t n,
                                                  c10::function_ref<void()> meanwhile) const {
  c10::DataPtr posted;
  if (gpu_) {
    TM_CHECK(!gpu_->is_capturing(),
             "torchmask: a result whose length depends on a mask cannot be captured in a CUDA "
             "graph; pass size=");
    posted = mailbox(n * sizeof(int64_t));
    const job::PostCounts post{counts, stride, n, static_cast<int64_t*>(posted.get())};
    std::fill_n(post.host, n, -1);
    gpu_->await_counts(post.host, n, [&] {
      gpu_->run(job::AnyGpuJob(&post));
      meanwhile();
    });
    counts = post.host;
    stride = 1;
  } else {
    meanwhile();
  }
  c10::SmallVector<int64_t, 8> values(n);
  for (int64_t i = 0; i < n; ++i) values[i] = counts ? counts[i * stride] : 0;
  return values;
}

TORCH_LIBRARY(torchmask, library) {
  library.def("_gpu_address() -> int");
  // These let tests and benchmarks force each instruction set.
  library.def("_supported_simd", &cpu::supported_simd);
  library.def("_use_simd", [](const std::string& name) { cpu::use_simd(name); });
}

}  // namespace torchmask
