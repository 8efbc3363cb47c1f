// Chooses the kernels for a job::DropoutProduct, and has the two small ones that they share.
#include "../support/floats.cuh"
#include "kernels.h"

namespace torchmask::cuda {
namespace {

using Job = job::DropoutProduct;

// These two take the type at run time, since their kernels are small and bound by latency.
__device__ float load_real(const void* data, Real type, int64_t i) {
  if (type == Real::kFloat) return static_cast<const float*>(data)[i];
  const uint16_t bits = static_cast<const uint16_t*>(data)[i];
  return type == Real::kHalf ? Half::widen(bits) : BFloat16::widen(bits);
}

__device__ void store_real(void* data, Real type, int64_t i, float value) {
  if (type == Real::kFloat) {
    static_cast<float*>(data)[i] = value;
  } else {
    static_cast<uint16_t*>(data)[i] =
        type == Real::kHalf ? Half::narrow(value, 0) : BFloat16::narrow(value, 0);
  }
}

__global__ __launch_bounds__(kThreads) void copy_weight_kernel(const Job job,
                                                               const Divider features, void* copy) {
  const auto [r, f] = features.divide(grid_thread());
  if (r >= job.rank) return;
  store_real(copy, job.type, grid_thread(),
             load_real(job.w.data, job.w.type, r * job.w.rank_stride + f * job.w.feature_stride));
}

__device__ float sum_of(const PartialSums& sums, int64_t numel, int64_t i) {
  constexpr int kBatch = tuning::kPartialSums;
  float total = 0;
  for (int64_t first = 0; first < sums.count; first += kBatch) {
    float parts[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u)
      parts[u] = first + u < sums.count ? sums.parts[(first + u) * numel + i] : 0;
#pragma unroll
    for (int u = 0; u < kBatch; ++u) total += parts[u];
  }
  return total;
}

// The first `w_numel` threads each finish an element of w_out, and the rest one of y_out.
__global__ __launch_bounds__(kThreads) void finish_sums_kernel(const Job job, const PartialSums y,
                                                               int64_t y_numel, const PartialSums w,
                                                               int64_t w_numel,
                                                               const Divider features) {
  if (const int64_t i = grid_thread(); i < w_numel) {
    const auto [r, f] = features.divide(i);
    store_real(job.w_out.data, job.w_out.type,
               r * job.w_out.rank_stride + f * job.w_out.feature_stride,
               sum_of(w, w_numel, i) * job.scale);
  } else if (const int64_t k = i - w_numel; k < y_numel) {
    float value = sum_of(y, y_numel, k) * job.scale;
    if (job.bias) value += load_real(job.bias, job.type, k % job.rank);
    store_real(job.y_out, job.type, k, value);
  }
}

Job with_contiguous_weight(Job job, const Queue& queue) {
  const Job::Weight& w = job.w;
  if (!w.data || (w.type == job.type && w.feature_stride == 1 && w.rank_stride == job.features))
    return job;
  const int64_t numel = job.rank * job.features;
  void* copy = queue.allocate(numel * size_of(job.type));
  launch(queue, copy_weight_kernel, ceil_div(numel, kThreads), job, Divider(job.features), copy);
  job.w = {copy, job.type, job.features, 1};
  return job;
}

}  // namespace

void finish_sums(const Job& job, PartialSums y, PartialSums w, const Queue& queue) {
  const int64_t y_numel = y.parts ? job.tokens * job.rank : 0;
  const int64_t w_numel = w.parts ? job.rank * job.features : 0;
  launch(queue, finish_sums_kernel, ceil_div(y_numel + w_numel, kThreads), job, y, y_numel, w,
         w_numel, Divider(job.features));
}

template <>
void run(const Job& job, const Queue& queue) {
  if (job.type == Real::kHalf && try_one_pass<Half>(job, queue)) return;
  if (job.type == Real::kBFloat16 && try_one_pass<BFloat16>(job, queue)) return;
  const Job ready = with_contiguous_weight(job, queue);
  if (job.y_out) compute_y_tf32(ready, queue);
  if (job.x_out) compute_x_tf32(ready, queue);
  if (job.w_out.data) compute_w_tf32(ready, queue);
}

}  // namespace torchmask::cuda
