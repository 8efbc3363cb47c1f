// Making ids from indices.
#include "../run.h"

namespace torchmask::cpu {

template <>
void run(const job::Resolve& job) {
  parallel_for(job.indices.count, grain_for(4), [&](int64_t begin, int64_t end) {
    const auto [indices, rows] = job;  // The compiler can see that the stores leave a copy alone.
    for (int64_t j = begin; j < end; ++j) {
      const int64_t row = indices.row(j);
      if (rows.data) rows.set(j, row);
    }
  });
}

}  // namespace torchmask::cpu
