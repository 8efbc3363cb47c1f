// Making ids from indices.
#include "../support/warp.cuh"

namespace torchmask::cuda {
namespace {

constexpr int kBatch = tuning::kScatterElements;

// Knowing the type of the index lets a thread start all its loads at once. Index is void for the
// rare types.
template <class Index>
__global__ __launch_bounds__(kThreads) void resolve_kernel(const
                                                           __grid_constant__ job::Resolve job) {
  const Indices& indices = job.indices;
  int64_t index[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    if constexpr (!std::is_void_v<Index>)
      index[u] = static_cast<const Index*>(
          indices.data)[lesser(vector_start<kBatch, 1>(u), indices.count - 1)];
  }
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    const int64_t j = vector_start<kBatch, 1>(u);
    if (j >= indices.count) return;
    const int64_t row =
        std::is_void_v<Index> ? indices.row(j) : indices.row(j, indices.resolve(index[u]));
    if (job.rows.data) job.rows.set(j, row);
  }
}

}  // namespace

template <>
void run(const job::Resolve& job, const Queue& queue) {
  const IndexType type = job.indices.type;
  launch(queue,
         type == IndexType::kInt32   ? resolve_kernel<int32_t>
         : type == IndexType::kInt64 ? resolve_kernel<int64_t>
                                     : resolve_kernel<void>,
         ceil_div(job.indices.count, kThreads * kBatch), job);
}

}  // namespace torchmask::cuda
