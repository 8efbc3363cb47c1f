// The choice of a kernel for SpMM.
#include "spmm.cuh"

namespace torchmask::cuda {
namespace {

template <class Type, int N, class Id, bool kHasHeads>
void sum_or_extreme(const job::Spmm& job, const Queue& queue) {
  is_sum(job.reduction)
      ? launch_spmm<SpmmForm<Type, N, Id, message::Weighted, Sum, kHasHeads>>(job, queue)
      : launch_spmm<SpmmForm<Type, N, Id, message::Weighted, Extreme, kHasHeads>>(job, queue);
}

template <class Type, int N, class Id>
void spmm_weighted(const job::Spmm& job, const Queue& queue) {
  if constexpr (N == kPerVector<BitsOf<Type>>) {
    if (job.terms.heads == 1) return sum_or_extreme<Type, N, Id, false>(job, queue);
  }
  sum_or_extreme<Type, N, Id, true>(job, queue);
}

// For the groups that have no members. Writing all rows costs little more than telling them apart.
void write_base(const job::Spmm& job, const Queue& queue) {
  const int64_t bytes = job.terms.outer * job.segments.rows * job.row_bytes();
  check(job.base
            ? cudaMemcpyAsync(job.output, job.base, bytes, cudaMemcpyDeviceToDevice, queue.stream)
            : cudaMemsetAsync(job.output, 0, bytes, queue.stream));
}

}  // namespace

template <>
void run(const job::Spmm& job, const Queue& queue) {
  if (!job.segments.block_span && job.base != job.output) write_base(job, queue);
  if (job.segments.members == 0) return;
  if (job.terms.message.kind != message::kWeighted) return spmm_of_message(job, queue);
  with_pieces(job.terms, {job.base}, job.output, [&](auto type, auto n) {
    using Type = decltype(type);
    job.segments.keys.wide ? spmm_weighted<Type, 1, int64_t>(job, queue)
                           : spmm_weighted<Type, decltype(n)::value, int32_t>(job, queue);
  });
}

}  // namespace torchmask::cuda
