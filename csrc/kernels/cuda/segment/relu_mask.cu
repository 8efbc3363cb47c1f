// One bit for each element of relu(x_j + e), which is all that its derivative needs.
#include "terms.cuh"

namespace torchmask::cuda {
namespace {

constexpr int kBatch = 2;

// A thread writes the same byte of kBatch members' rows.
template <class Type, int N, class Id>
__global__ __launch_bounds__(kThreads) void relu_mask_kernel(const
                                                             __grid_constant__ job::ReluMask job,
                                                             const Divider row_bytes) {
  using Byte = Columns<N, 8 / N>;
  const auto [batch, byte] = row_bytes.divide(grid_thread());
  if (batch * kBatch >= job.members) return;
  const Byte columns(byte * (8 / N), 1, job.terms.inner / N);

  Id members[kBatch], sources[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u)
    sources[u] = members[u] = lesser(batch * kBatch + u, job.members - 1);
  look_up(job.terms.sources.rows, sources);
  OtherOperands<Type, Byte, AnyMessage> others[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u)
    others[u].load(job.terms, columns, 0, 0, members[u], Id{0}, sources[u]);
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    uint32_t bits = 0;
#pragma unroll
    for (int e = 0; e < 8; ++e)
      bits |= (others[u].term(message::ReluAdd{}, job.terms.message, e, 0) != 0) << e;
    static_cast<uint8_t*>(job.output)[members[u] * row_bytes.value() + byte] = bits;
  }
}

}  // namespace

template <>
void run(const job::ReluMask& job, const Queue& queue) {
  const int64_t bytes = job.terms.mask_bytes();
  with_real_pieces(job.terms, {}, nullptr, job.has_wide_lists(), [&](auto type, auto n, auto id) {
    launch(queue, relu_mask_kernel<decltype(type), decltype(n)::value, decltype(id)>,
           ceil_div(ceil_div(job.members, kBatch) * bytes, kThreads), job, Divider(bytes));
  });
}

}  // namespace torchmask::cuda
