// Chooses the kernels for a job::DropoutProduct, and has the two small ones that they share.
#include <atomic>

#include "../support/floats.cuh"
#include "../support/warp.cuh"
#include "kernels.h"

namespace torchmask::cuda {
namespace {

using Job = job::DropoutProduct;

// These two take the type at run time, since their kernels are small and bound by latency.
__device__ float load_real(const void* data, Number type, int64_t i) {
  if (type == Number::kFloat) return static_cast<const float*>(data)[i];
  const uint16_t bits = static_cast<const uint16_t*>(data)[i];
  return type == Number::kHalf ? Half::widen(bits) : BFloat16::widen(bits);
}

__device__ void store_real(void* data, Number type, int64_t i, float value) {
  if (type == Number::kFloat) {
    static_cast<float*>(data)[i] = value;
  } else {
    static_cast<uint16_t*>(data)[i] =
        type == Number::kHalf ? Half::narrow(value, 0) : BFloat16::narrow(value, 0);
  }
}

__global__ __launch_bounds__(kThreads) void copy_weight_kernel(const Job job,
                                                               const Divider features, void* copy) {
  const auto [r, f] = features.divide(grid_thread());
  if (r >= job.rank) return;
  store_real(copy, job.type, grid_thread(),
             load_real(job.w.data, job.w.type, r * job.w.rank_stride + f * job.w.feature_stride));
}

// The sums of one output. Where there are many parts, several lanes share each element.
struct Sums {
  Sums(PartialSums given, int64_t numel)
      : partial(given),
        numel(given.parts ? numel : 0),
        shift(given.count > 64 * tuning::kPartialSums  ? 5
              : given.count > 4 * tuning::kPartialSums ? 2
                                                       : 0) {}

  int64_t blocks() const { return ceil_div(numel << shift, kThreads); }

  // Calls write(i, sum) for this block's elements. The whole block must call this.
  template <class Write>
  __device__ void finish(int64_t block, const Write& write) const {
    constexpr int kBatch = tuning::kPartialSums;
    const int sharing = 1 << shift, per_warp = kWarp >> shift, turn = lane() >> (5 - shift);
    const int64_t i = (block * kWarps + warp()) * per_warp + (lane() & (per_warp - 1));
    const int count = i < numel ? partial.count : 0;
    const float* part = partial.parts + turn * numel + i;
    float total = 0;
    for (int first = turn; first < count; first += kBatch * sharing) {
      float terms[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u, part += numel << shift)
        terms[u] = first + u * sharing < count ? *part : 0;
#pragma unroll
      for (int u = 0; u < kBatch; ++u) total += terms[u];
    }
    for (int distance = per_warp; distance < kWarp; distance *= 2)
      total += __shfl_xor_sync(kAllLanes, total, distance);
    if (i < numel && turn == 0) write(i, total);
  }

  PartialSums partial;
  int64_t numel;
  int shift;
};

// The first `w_blocks` blocks finish w_out, and the rest y_out.
__global__ __launch_bounds__(kThreads) void finish_sums_kernel(const Job job, const Sums y,
                                                               const Sums w, unsigned w_blocks,
                                                               const Divider features) {
  if (blockIdx.x < w_blocks) {
    w.finish(blockIdx.x, [&](int64_t i, float sum) {
      const auto [r, f] = features.divide(i);
      store_real(job.w_out.data, job.w_out.type,
                 r * job.w_out.rank_stride + f * job.w_out.feature_stride, sum * job.scale);
    });
  } else {
    y.finish(blockIdx.x - w_blocks, [&](int64_t i, float sum) {
      sum *= job.scale;
      store_real(job.y_out, job.type, i,
                 job.bias ? sum + load_real(job.bias, job.type, i % job.rank) : sum);
    });
  }
}

Job with_contiguous_weight(Job job, const Queue& queue) {
  const Job::Weight& w = job.w;
  if (!w.data || (w.type == job.type && w.feature_stride == 1 && w.rank_stride == job.features &&
                  Operand<char>(w.data).is_aligned()))
    return job;
  const int64_t numel = job.rank * job.features;
  void* copy = queue.scratch<char>(numel * size_of(job.type));
  launch(queue, copy_weight_kernel, ceil_div(numel, kThreads), job, Divider(job.features), copy);
  job.w = {copy, job.type, job.features, 1};
  return job;
}

}  // namespace

void finish_sums(const Job& job, PartialSums y, PartialSums w, const Queue& queue) {
  const Sums of_y(y, job.tokens * job.rank), of_w(w, job.rank * job.features);
  launch(queue, finish_sums_kernel, of_y.blocks() + of_w.blocks(), job, of_y, of_w,
         static_cast<unsigned>(of_w.blocks()), Divider(job.features));
}

// A later GPU may be running the PTX that was built for Turing, so the code decides, and not the
// GPU.
bool has_dropout_product() {
  static std::atomic<int> by_device[128];  // torch numbers devices in a signed byte.
  int device = 0;
  cudaFuncAttributes attributes;
  if (cudaGetDevice(&device) == cudaSuccess && !by_device[device] &&
      cudaFuncGetAttributes(&attributes, copy_weight_kernel) == cudaSuccess)
    by_device[device] = attributes.ptxVersion;
  return by_device[device] >= 80;
}

template <>
void run(const Job& job, const Queue& queue) {
  if (job.type == Number::kHalf && try_one_pass<Half>(job, queue)) return;
  if (job.type == Number::kBFloat16 && try_one_pass<BFloat16>(job, queue)) return;
  const Job ready = with_contiguous_weight(job, queue);
  if (job.y_out) compute_y_tf32(ready, queue);
  if (job.x_out) compute_x_tf32(ready, queue);
  if (job.w_out.data) compute_w_tf32(ready, queue);
}

}  // namespace torchmask::cuda
