// Making ids from indices, and the questions about ids that need no sort.
#include "run.h"

namespace torchmask::cpu {

template <>
void run(const job::Resolve& job) {
  parallel_for(job.indices.count, grain_for(8), [&](int64_t begin, int64_t end) {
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
    while (begin < end && !job.falls_after(begin)) ++begin;
    if (begin < end) __atomic_store_n(job.found, 1, __ATOMIC_RELAXED);
  });
}

template <>
void run(const job::KeepLast& job) {
  const LastOfEach table = job.table;
  memset(table.slots.data, kNoRow, table.capacity * (table.slots.wide ? 8 : 4));
  for (int64_t member = 0; member < table.members; ++member) {
    if (const int64_t id = table.ids[member]; id != kNoRow)
      table.slots.set(table.find(id, [&](int64_t slot) { return table.slots[slot]; }), member);
  }
  parallel_for(table.members, grain_for(16), [&](int64_t begin, int64_t end) {
    for (int64_t member = begin; member < end; ++member)
      job.output.set(member, table.id_if_last(member));
  });
}

}  // namespace torchmask::cpu
