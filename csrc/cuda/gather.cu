#include "vector.cuh"
#include "wide_rows.h"

namespace torchmask::cuda {
namespace {

using tuning::kStageBytes, tuning::kStageThreads;

template <class T, class Index, class Map>
struct Gather {
  int64_t outer, numel;
  Divider inner, count;
  Indices indices;
  Operand<T, Map> input, background;
  Constant constant;
  Operand<T> output;

  __device__ Index index(int64_t j) const { return static_cast<const Index*>(indices.data)[j]; }
};

// Adjacent lanes make adjacent elements, so those of one row share their requests to memory. That
// leaves few instructions for each, and offsets are 32 bits wide where they fit.
template <class T, class Index, class Map, class Offset>
__global__ __launch_bounds__(kThreads) void gather_kernel(
    const __grid_constant__ Gather<T, Index, Map> op) {
  constexpr int kBatch = tuning::kGatherElements;
  const Offset numel = op.numel, inner = op.inner.value(), axis = op.indices.axis.value();
  const Offset first = vector_start<kBatch, 1>(0);
  Index index[kBatch];
  Offset in_row_zero[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    auto [j, column] = op.inner.divide(lesser<Offset>(first + u * kWarp, numel - 1));
    if (op.outer > 1) {
      const auto [o, within] = op.count.divide(j);
      j = within;
      column += o * axis * inner;
    }
    index[u] = op.index(j);
    in_row_zero[u] = column;
  }

  int64_t rows[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u) rows[u] = op.indices.resolve(index[u]);

  Vec<T, 1> values[kBatch];
  bool changes[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    const Offset i = first + u * kWarp;
    changes[u] = i < numel;
    if (rows[u] >= 0) {
      values[u] = Vec<T, 1>::load_aligned(&op.input[in_row_zero[u] + Offset(rows[u]) * inner]);
    } else if (!op.background.data) {
      values[u] = Vec<T, 1>::all(element_of<T>(op.constant));
    } else if (changes[u] &= op.background.data != op.output.data) {
      values[u] = Vec<T, 1>::load_aligned(&op.background[i]);
    }
  }
  T* out = op.output.data + first;
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    if (changes[u]) values[u].store_aligned(out + u * kWarp);
  }
}

// For picking many single elements from each of many short rows. L1 serves scattered reads a line
// at a time, and shared memory all at once, so a block copies its row there first.
template <class T, class Index>
__global__ __launch_bounds__(kStageThreads) void staged_gather_kernel(
    const Gather<T, Index, Flat> op) {
  constexpr int N = kPerVector<T>, kBatch = tuning::kStagedVectors;
  __shared__ uint4 stage[kStageBytes / 16];
  T* row = reinterpret_cast<T*>(stage);
  const int axis = op.indices.axis.value();
  const int64_t o = blockIdx.x, count = op.count.value();
  for (int first = threadIdx.x * N; first < axis; first += kBatch * kStageThreads * N) {
    Vec<T> loaded[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int k = first + u * kStageThreads * N;
      loaded[u] = op.input.load(o * axis + k, overlap(k, N, axis));
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int k = first + u * kStageThreads * N;
      if (k < axis) loaded[u].store_aligned(row + k);
    }
  }
  __syncthreads();  // Any thread may pick any element.

  for (int64_t first = threadIdx.x; first < count; first += kBatch * kStageThreads) {
    Index picks[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u)
      picks[u] = op.index(lesser(first + u * kStageThreads, count - 1));
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int64_t j = first + u * kStageThreads, k = op.indices.resolve(picks[u]);
      if (j < count) op.output[o * count + j] = k == kNoRow ? element_of<T>(op.constant) : row[k];
    }
  }
}

template <class T, class Index, class Map>
void launch_gather(const job::Gather& job, const Queue& queue) {
  const int64_t count = job.indices.count, axis = job.indices.axis.value();
  const Gather<T, Index, Map> op{job.outer,
                                 job.outer * count * job.inner,
                                 Divider(job.inner),
                                 Divider(count),
                                 job.indices,
                                 Operand<T, Map>(job.input),
                                 Operand<T, Map>(job.background.view),
                                 job.background.constant,
                                 Operand<T>(job.output)};
  auto kernel = gather_kernel<T, Index, Map, int64_t>;
  if constexpr (std::is_same_v<Map, Flat>) {
    if (job.outer * greater(count, axis) * job.inner <= INT32_MAX) {
      kernel = gather_kernel<T, Index, Map, uint32_t>;
    }
    if (job.inner == 1 && !op.background.data && axis * sizeof(T) <= kStageBytes &&
        count >= kStageThreads && count * tuning::kStagedGatherRatio >= axis &&
        job.outer * kStageThreads >= multiprocessors() * tuning::kLoopingThreads) {
      return launch<kStageThreads>(queue, staged_gather_kernel<T, Index>, job.outer, op);
    }
  }
  launch(queue, kernel, ceil_div(op.numel, kThreads * tuning::kGatherElements), op);
}

__global__ __launch_bounds__(kThreads) void resolve_kernel(const job::Resolve job) {
  const int64_t j = grid_thread();
  if (j < job.indices.count) job.rows[j] = job.indices.row(j);
}

}  // namespace

template <>
void run(const job::Resolve& job, const Queue& queue) {
  launch(queue, resolve_kernel, ceil_div(job.indices.count, kThreads), job);
}

template <>
void run(const job::Gather& job, const Queue& queue) {
  const bool flat = all_flat(job.input, job.background.view);
  if (flat && job.inner * job.element_size >= tuning::kWideRowBytes)
    return gather_wide_rows(job, queue);
  with_element(job.element_size, [&](auto element) {
    with_map(flat, [&](auto map) {
      using T = decltype(element);
      using Map = typename decltype(map)::type;
      job.indices.type == IndexType::kInt32 ? launch_gather<T, int32_t, Map>(job, queue)
                                            : launch_gather<T, int64_t, Map>(job, queue);
    });
  });
}

}  // namespace torchmask::cuda
