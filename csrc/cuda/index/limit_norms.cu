// embedding's max_norm.
#include <cub/block/block_reduce.cuh>

#include "../../core/norms.h"
#include "../support/floats.cuh"

namespace torchmask::cuda {
namespace {

// A block takes one row. Its second pass finds the row in the cache.
template <class Type, int kBlockThreads>
__global__ __launch_bounds__(kBlockThreads) void limit_norms_kernel(
    const __grid_constant__ job::LimitNorms job) {
  using F = typename Type::F;
  using Reduce = cub::BlockReduce<F, kBlockThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ F scale;
  const int64_t id = job.ids[blockIdx.x];
  if (id == kNoRow) return;
  auto* row = static_cast<BitsOf<Type>*>(job.table) + id * job.row_stride;
  const Norm<F> norm{F(job.order)};

  F total = norm.identity();
#pragma unroll 4
  for (int64_t c = threadIdx.x; c < job.width; c += kBlockThreads) {
    const auto* parts = row + c * job.column_stride;
    const F real = Type::widen(parts[0]);
    total =
        norm(total, norm.term(job.is_complex ? hypot(real, Type::widen(parts[1])) : fabs(real)));
  }
  total = Reduce(storage).Reduce(total, norm);
  if (threadIdx.x == 0) scale = norm.scale_for(total, job.limit);
  __syncthreads();  // Every thread needs the scale.
  if (scale == 1) return;

  for (int64_t c = threadIdx.x; c < job.width; c += kBlockThreads) {
    for (int part = 0; part <= job.is_complex; ++part) {
      auto& element = row[c * job.column_stride + part];
      const F scaled[1] = {Type::widen(element) * scale};
      element = narrow<Type>(scaled).get(0);
    }
  }
}

}  // namespace

template <>
void run(const job::LimitNorms& job, const Queue& queue) {
  with_real(job.type, [&](auto type) {
    using Type = decltype(type);
    constexpr int kWide = tuning::kNormThreads;
    job.width < kWide ? launch<kWarp>(queue, limit_norms_kernel<Type, kWarp>, job.count, job)
                      : launch<kWide>(queue, limit_norms_kernel<Type, kWide>, job.count, job);
  });
}

}  // namespace torchmask::cuda
