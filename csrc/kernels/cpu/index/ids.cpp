// Making ids from indices, and the questions about ids that need no sort.
#include "../run.h"

namespace torchmask::cpu {
namespace {

template <class Unsigned>
bool is_sorted(const job::FindDescent& job, int64_t begin, int64_t end) {
  while (begin < end && !job.falls_after<Unsigned>(begin)) ++begin;
  return begin == end;
}

}  // namespace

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

template <>
void run(const job::FindDescent& job) {
  parallel_for(job.members - 1, grain_for(4), [&](int64_t begin, int64_t end) {
    if (!(job.ids.wide ? is_sorted<uint64_t> : is_sorted<uint32_t>)(job, begin, end))
      __atomic_store_n(job.found, 1, __ATOMIC_RELAXED);
  });
}

}  // namespace torchmask::cpu
