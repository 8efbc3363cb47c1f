// SpMM of every message but Weighted. These are always sums of real numbers.
#include "spmm.cuh"

namespace torchmask::cuda {
namespace {

template <class Type, int N, class Id>
void choose_kernel(const job::Spmm& job, const Queue& queue) {
  using namespace message;
  const job::Terms& terms = job.terms;
  if constexpr (N == kPerVector<BitsOf<Type>>) {
    const Kind kind = terms.message.kind;
    const bool has_weights = terms.weights.data || terms.message.tie_weights.data;
    if (kind == kTieCount && !has_weights)
      return launch_spmm<SpmmForm<Type, N, Id, TieCount>>(job, queue);
    if (kind == kTieMask && !has_weights && terms.values.data)
      return launch_spmm<SpmmForm<Type, N, Id, TieMask>>(job, queue);
    if (kind == kLeakySlope && terms.values.data && terms.values.row_stride == 0)
      return launch_spmm<SpmmForm<Type, N, Id, LeakySlope>>(job, queue);
  }
  launch_spmm<SpmmForm<Type, N, Id, AnyMessage>>(job, queue);
}

}  // namespace

void spmm_of_message(const job::Spmm& job, const Queue& queue) {
  with_real_pieces(job.terms, {job.base}, job.output, job.segments.keys.wide,
                   [&](auto type, auto n, auto id) {
                     choose_kernel<decltype(type), decltype(n)::value, decltype(id)>(job, queue);
                   });
}

}  // namespace torchmask::cuda
