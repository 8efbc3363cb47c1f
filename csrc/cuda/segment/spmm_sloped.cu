// SpMM of terms that have slopes. Those are always real.
#include "spmm.cuh"

namespace torchmask::cuda {

void spmm_sloped(const job::Spmm& job, const Queue& queue) {
  with_real_pieces(
      job.terms, {job.base}, job.output, job.segments.keys.wide, [&](auto type, auto n, auto id) {
        launch_spmm<decltype(type), decltype(n)::value, Kind::kSloped, decltype(id), true>(job,
                                                                                           queue);
      });
}

}  // namespace torchmask::cuda
