// SpMM of terms that have slopes. Those are always real.
#include "spmm.cuh"

namespace torchmask::cuda {
namespace {

Kind kind_of(const job::Terms& terms) {
  const job::Slopes& slopes = terms.slopes;
  if (slopes.kind == slopes.kLeakyRelu && terms.values.data && terms.values.row_stride == 0)
    return Kind::kLeakySum;
  if (terms.weights.data || slopes.weights.data) return Kind::kSloped;
  if (slopes.kind == slopes.kTiesOfGroup && terms.counts_ties) return Kind::kTieCount;
  return slopes.kind == slopes.kTiesOfSource && terms.values.data ? Kind::kTiedSum : Kind::kSloped;
}

template <class Type, int N, class Id>
void launch_sloped(const job::Spmm& job, const Queue& queue) {
  if constexpr (N == kPerVector<BitsOf<Type>>) {
    const Kind kind = kind_of(job.terms);
    if (kind == Kind::kTieCount) return launch_spmm<Type, N, Kind::kTieCount, Id, true>(job, queue);
    if (kind == Kind::kTiedSum) return launch_spmm<Type, N, Kind::kTiedSum, Id, true>(job, queue);
    if (kind == Kind::kLeakySum) return launch_spmm<Type, N, Kind::kLeakySum, Id, true>(job, queue);
  }
  launch_spmm<Type, N, Kind::kSloped, Id, true>(job, queue);
}

}  // namespace

void spmm_sloped(const job::Spmm& job, const Queue& queue) {
  with_real_pieces(job.terms, {job.base}, job.output, job.segments.keys.wide,
                   [&](auto type, auto n, auto id) {
                     launch_sloped<decltype(type), decltype(n)::value, decltype(id)>(job, queue);
                   });
}

}  // namespace torchmask::cuda
