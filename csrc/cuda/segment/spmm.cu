// The choice of a kernel for SpMM.
#include "empty_groups.h"
#include "spmm.cuh"
#include "spmm_narrow.h"

namespace torchmask::cuda {
namespace {

template <class Type, int N, class Id, bool kHasHeads>
void sum_or_extreme(const job::Spmm& job, const Queue& queue) {
  is_sum(job.reduction) ? launch_spmm<Type, N, Kind::kSum, Id, kHasHeads>(job, queue)
                        : launch_spmm<Type, N, Kind::kExtreme, Id, kHasHeads>(job, queue);
}

template <class Type, int N, class Id>
void spmm_plain(const job::Spmm& job, const Queue& queue) {
  if constexpr (N == kPerVector<BitsOf<Type>>) {
    if (job.terms.heads == 1) return sum_or_extreme<Type, N, Id, false>(job, queue);
  }
  sum_or_extreme<Type, N, Id, true>(job, queue);
}

}  // namespace

template <>
void run(const job::Spmm& job, const Queue& queue) {
  if (!job.segments.block_span && job.base != job.output) write_empty_groups(job, queue);
  if (job.segments.members == 0) return;
  if (job.fan_out_bits > kFanOutBits) return spmm_narrow(job, queue);
  if (job.terms.slopes.kind) return spmm_sloped(job, queue);
  with_pieces(job.terms, {job.base}, job.output, [&](auto type, auto n) {
    using Type = decltype(type);
    job.segments.keys.wide ? spmm_plain<Type, 1, int64_t>(job, queue)
                           : spmm_plain<Type, decltype(n)::value, int32_t>(job, queue);
  });
}

}  // namespace torchmask::cuda
