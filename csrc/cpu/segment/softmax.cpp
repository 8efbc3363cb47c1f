// The elementwise steps of a softmax over groups. SpMM takes its maxima and its sums.
#include <cmath>

#include "../run.h"

namespace torchmask::cpu {
namespace {

template <class F>
void step(const job::SoftmaxStep& job, int64_t begin, int64_t end) {
  for (int64_t member = begin; member < end; ++member) {
    const int64_t group = job.groups[member];
    const F* x = static_cast<const F*>(job.input) + member * job.inner;
    F* output = static_cast<F*>(job.output) + member * job.inner;
    if (group == kNoRow) {
      std::fill_n(output, job.inner, 0);
      continue;
    }
    const F* y = static_cast<const F*>(job.by_group) + group * job.inner;
    if (job.divides) {
#pragma omp simd
      for (int64_t c = 0; c < job.inner; ++c) output[c] = x[c] / y[c];
    } else {
      for (int64_t c = 0; c < job.inner; ++c) output[c] = std::exp(x[c] - y[c]);
    }
  }
}

}  // namespace

template <>
void run(const job::SoftmaxStep& job) {
  parallel_for(job.members, grain_for(16 * job.inner), [&](int64_t begin, int64_t end) {
    (job.type == Number::kDouble ? step<double> : step<float>)(job, begin, end);
  });
}

}  // namespace torchmask::cpu
