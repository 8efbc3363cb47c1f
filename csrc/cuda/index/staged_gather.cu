// Picking many single elements from each of many short rows. L1 serves scattered reads a line at a
// time, and shared memory all at once, so a block copies its rows there first.
#include "staged_gather.h"

#include "../support/stage.cuh"

namespace torchmask::cuda {
namespace {

using tuning::kStageBytes, tuning::kStageThreads;

template <class T, class Index>
__global__ __launch_bounds__(kStageThreads) void staged_gather_kernel(const T* input,
                                                                      const Indices indices, T fill,
                                                                      T* output, int64_t outer,
                                                                      int block_rows) {
  constexpr int kBatch = tuning::kStagedIndices;
  __shared__ uint4 stage[kStageBytes / 16 + 1];
  const int64_t o = int64_t{blockIdx.x} * block_rows, count = indices.count;
  const int axis = indices.axis.value(), rows = overlap(o, block_rows, outer);
  T* staged = reinterpret_cast<T*>(stage);
  staged += stage_values<kStageThreads>(input, outer * axis, o * axis, rows * axis, staged);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();  // Any thread may pick any element.

  for (int64_t first = threadIdx.x; first < count; first += kBatch * kStageThreads) {
    Index index[kBatch];
    int picks[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      index[u] =
          static_cast<const Index*>(indices.data)[lesser(first + u * kStageThreads, count - 1)];
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) picks[u] = indices.resolve(index[u]);
#pragma unroll 1
    for (int r = 0; r < rows; ++r) {
      T* out = output + (o + r) * count + first;
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (first + u * kStageThreads >= count) break;
        out[u * kStageThreads] = picks[u] == kNoRow ? fill : staged[r * axis + picks[u]];
      }
    }
  }
}

}  // namespace

int rows_to_stage(const job::Gather& job) {
  const int64_t count = job.indices.count, axis = job.indices.axis.value();
  if (job.outer == 1 || axis == 0 || job.inner > 1 || job.background.view.data) return 0;
  if (count < kStageThreads || count * tuning::kStagedGatherRatio < axis) return 0;
  // As many as fit the stage, and leave enough blocks to fill the GPU.
  return lesser(kStageBytes / (axis * job.element_size),
                job.outer * kStageThreads / (multiprocessors() * tuning::kLoopingThreads));
}

void gather_staged(const job::Gather& job, int rows, const Queue& queue) {
  with_element(job.element_size, [&](auto element) {
    using T = decltype(element);
    launch<kStageThreads>(queue,
                          job.indices.type == IndexType::kInt32 ? staged_gather_kernel<T, int32_t>
                                                                : staged_gather_kernel<T, int64_t>,
                          ceil_div(job.outer, rows), static_cast<const T*>(job.input.data),
                          job.indices, element_of<T>(job.background.constant),
                          static_cast<T*>(job.output), job.outer, rows);
  });
}

}  // namespace torchmask::cuda
