#include "backend.h"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/stable/c/shim.h>

#include "../../kernels/cpu/run.h"
#include "../../kernels/cpu/simd/simd.h"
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

// Python builds and loads the CUDA library on demand. It also finds the function behind
// torch.cuda.set_sync_debug_mode, which only a CUDA build of torch has.
struct Cuda {
  const TorchmaskCuda* library;
  void (*report_sync)();
};

std::atomic<const Cuda*> loaded{nullptr};

const TorchmaskCuda* load_cuda() {
  static const Operator<std::tuple<int64_t, int64_t>()> addresses("_cuda_addresses");
  if (!loaded) {
    // The load is no part of the user's program: keep it from modes and transforms.
    const c10::impl::ForceDispatchKeyGuard unobserved(c10::default_included_set,
                                                      c10::default_excluded_set);
    const auto [entry, report_sync] = addresses();
    const TorchmaskCuda* library = reinterpret_cast<decltype(&torchmask_cuda)>(entry)();
    TORCH_CHECK(library->version == TORCHMASK_ABI,
                "torchmask: its CUDA library was built from other sources than its main one. "
                "Reinstall torchmask.");
    loaded = new Cuda{library, reinterpret_cast<void (*)()>(report_sync)};
  }
  return loaded.load()->library;
}

// torch's allocator hands freed memory only to later work on the same stream, so a job's scratch
// may be freed as soon as the job is enqueued.
struct Scratch {
  std::vector<c10::DataPtr> blocks;
  std::exception_ptr error;

  static void* allocate(void* context, size_t bytes) try {
    c10::Allocator* allocator = at::detail::getCUDAHooks().getCUDADeviceAllocator();
    return static_cast<Scratch*>(context)->blocks.emplace_back(allocator->allocate(bytes)).get();
  } catch (...) {
    static_cast<Scratch*>(context)->error = std::current_exception();
    return nullptr;
  }
};

}  // namespace

Backend::Backend(c10::Device device)
    : guard_(device), gpu_(device.is_cuda() ? load_cuda() : nullptr) {}

c10::Stream Backend::stream() const {
  return c10::impl::getDeviceGuardImpl(at::kCUDA)->getStream(guard_.current_device());
}

void Backend::run(job::AnyJob job) const {
  const auto on_cpu = [](const auto* specific) {
    if constexpr (!job::kNeedsGpu<std::decay_t<decltype(*specific)>>) cpu::run(*specific);
  };
  if (!gpu_) return std::visit(on_cpu, job);
  Scratch scratch;
  const TorchmaskQueue queue{stream().native_handle(), Scratch::allocate, &scratch};
  const char* error =
      std::visit([&](auto* specific) { return gpu_->run(job.index(), specific, &queue); }, job);
  if (scratch.error) std::rethrow_exception(scratch.error);
  TORCH_CHECK(!error, error);
}

c10::DataPtr Backend::mailbox(size_t bytes) const {
  return (gpu_ ? at::getHostAllocator(at::kCUDA) : c10::GetCPUAllocator())->allocate(bytes);
}

void Backend::wait(c10::function_ref<void()> meanwhile) const {
  if (meanwhile) {
    read_counts(nullptr, 0, 1, meanwhile);
  } else if (gpu_) {
    stream().synchronize();
  }
}

c10::SmallVector<int64_t, 8> Backend::read_counts(const int64_t* counts, int64_t stride, int64_t n,
                                                  c10::function_ref<void()> meanwhile) const {
  c10::DataPtr posted;
  if (gpu_) {
    TM_CHECK(!is_capturing(),
             "torchmask: a result whose length depends on a mask cannot be captured in a CUDA "
             "graph; pass size=");
    posted = mailbox(n * sizeof(int64_t));
    const job::PostCounts post{counts, stride, n, static_cast<int64_t*>(posted.get())};
    std::fill_n(post.host, n, -1);
    run(&post);
    // Watching the mailbox answers sooner than the driver does, and lets later work run on. The
    // mailbox must outlive its kernel, even if something throws.
    const auto watch = [&] {
      constexpr int kLooksPerQuery = 1 << 16;  // A stream that has failed will never post.
      for (int64_t k = 0, looks = 1; k < n; ++looks) {
        k += __atomic_load_n(post.host + k, __ATOMIC_ACQUIRE) >= 0;
        if (looks % kLooksPerQuery == 0 && stream().query()) return;
      }
    };
    try {
      loaded.load()->report_sync();
      meanwhile();
    } catch (...) {
      watch();
      throw;
    }
    watch();
    counts = post.host, stride = 1;
  } else {
    meanwhile();
  }
  c10::SmallVector<int64_t, 8> values(n);
  for (int64_t i = 0; i < n; ++i) values[i] = counts ? counts[i * stride] : 0;
  return values;
}

TORCH_LIBRARY(torchmask, library) {
  library.def("_cuda_addresses() -> (int, int)");
  // These let tests and benchmarks force each instruction set.
  library.def("_supported_simd", &cpu::supported_simd);
  library.def("_use_simd", [](const std::string& name) { cpu::use_simd(name); });
}

}  // namespace torchmask
