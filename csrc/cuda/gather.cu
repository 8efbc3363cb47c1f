#include "vector.cuh"

namespace torchmask::cuda {
namespace {

constexpr int kStageBytes = 24 << 10;  // Small enough to leave a multiprocessor all of its threads.

template <class T, class Index, class Map>
struct Gather {
  // Narrow elements have a register each until they are stored, which limits how many can fly.
  static constexpr int kVectors = lesser(tuning::kGatherVectors, greater(1, 16 / kPerVector<T>));

  int64_t numel;
  Divider inner, count;
  Indices indices;
  Operand<T, Map> input, background;
  Constant constant;
  Operand<T> output;

  __device__ Index index(int64_t j) const { return static_cast<const Index*>(indices.data)[j]; }
};

// Each thread makes whole, aligned vectors of the output, whatever rows they are cut from.
template <class T, class Index, class Map>
__global__ __launch_bounds__(kThreads) void gather_kernel(
    const __grid_constant__ Gather<T, Index, Map> op) {
  constexpr int N = kPerVector<T>, kVectors = Gather<T, Index, Map>::kVectors;
  const int64_t inner = op.inner.value(), count = op.count.value(), axis = op.indices.axis.value();

  struct Cursor {
    int64_t o, j, column;
    Index index;
  } cursors[kVectors];
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    const int64_t i = vector_start<kVectors, N>(u);
    const auto within = op.inner.divide(i);
    const auto row = op.count.divide(within.quotient);
    cursors[u] = {row.quotient, row.remainder, within.remainder,
                  i < op.numel ? op.index(row.remainder) : Index{}};
  }

  const bool in_place = op.background.data == op.output.data;
  Vec<T, 1> values[kVectors][N];
  int valid[kVectors];
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    const int64_t i = vector_start<kVectors, N>(u);
    valid[u] = overlap(i, N, op.numel);
    if (valid[u] == 0) continue;
    auto [o, j, column, index] = cursors[u];
    int64_t row = op.indices.resolve(index);
    if (in_place && row == kNoRow && column + valid[u] <= inner) valid[u] = 0;
    int64_t from = (o * axis + row) * inner + column;
#pragma unroll
    for (int e = 0; e < N; ++e, ++column, ++from) {
      if (e >= valid[u]) break;
      if (e > 0 && column == inner) {
        if (++j == count) j = 0, ++o;
        row = op.indices.resolve(op.index(j));
        column = 0;
        from = (o * axis + row) * inner;
      }
      const T* source = row != kNoRow        ? &op.input[from]
                        : op.background.data ? &op.background[i + e]
                                             : nullptr;
      values[u][e] =
          source ? Vec<T, 1>::load_aligned(source) : Vec<T, 1>::all(element_of<T>(op.constant));
    }
  }

#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    Vec<T> vec;
#pragma unroll
    for (int e = 0; e < N; ++e) vec.set(e, values[u][e].get(0));
    op.output.store(vector_start<kVectors, N>(u), valid[u], vec);
  }
}

// For picking many single elements from each of many short rows. L1 serves scattered reads a line
// at a time, and shared memory all at once, so a block copies its row there first.
template <class T, class Index>
__global__ __launch_bounds__(kThreads) void staged_gather_kernel(const Gather<T, Index, Flat> op) {
  constexpr int N = kPerVector<T>, kBatch = tuning::kGatherVectors;
  __shared__ uint4 stage[kStageBytes / 16];
  T* row = reinterpret_cast<T*>(stage);
  const int axis = op.indices.axis.value();
  const int64_t o = blockIdx.x, count = op.count.value();
  for (int first = threadIdx.x * N; first < axis; first += kBatch * kThreads * N) {
    Vec<T> loaded[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int k = first + u * kThreads * N;
      loaded[u] = op.input.load(o * axis + k, overlap(k, N, axis));
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int k = first + u * kThreads * N;
      if (k < axis) loaded[u].store_aligned(row + k);
    }
  }
  __syncthreads();  // Any thread may pick any element.

  for (int64_t first = threadIdx.x; first < count; first += kBatch * kThreads) {
    Index picks[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) picks[u] = op.index(lesser(first + u * kThreads, count - 1));
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int64_t j = first + u * kThreads, k = op.indices.resolve(picks[u]);
      if (j < count) op.output[o * count + j] = k == kNoRow ? element_of<T>(op.constant) : row[k];
    }
  }
}

template <class T, class Index, class Map>
void launch_gather(const job::Gather& job, const Queue& queue) {
  const int64_t count = job.indices.count, axis = job.indices.axis.value();
  const Gather<T, Index, Map> op{job.outer * count * job.inner,
                                 Divider(job.inner),
                                 Divider(count),
                                 job.indices,
                                 Operand<T, Map>(job.input),
                                 Operand<T, Map>(job.background.view),
                                 job.background.constant,
                                 Operand<T>(job.output)};
  if constexpr (std::is_same_v<Map, Flat>) {
    if (job.inner == 1 && !op.background.data && axis * sizeof(T) <= kStageBytes &&
        count >= kThreads && count * tuning::kStagedGatherRatio >= axis &&
        job.outer >= queue.multiprocessors * tuning::kLoopingBlocks) {
      return launch(queue, staged_gather_kernel<T, Index>, job.outer, op);
    }
  }
  launch(queue, gather_kernel<T, Index, Map>,
         ceil_div(op.numel, kThreads * op.kVectors * kPerVector<T>), op);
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
  with_element(job.element_size, [&](auto element) {
    with_map(all_flat(job.input, job.background.view), [&](auto map) {
      using T = decltype(element);
      using Map = typename decltype(map)::type;
      job.indices.type == IndexType::kInt32 ? launch_gather<T, int32_t, Map>(job, queue)
                                            : launch_gather<T, int64_t, Map>(job, queue);
    });
  });
}

}  // namespace torchmask::cuda
