// Making ids from indices, and the questions about ids that need no sort.
#include <algorithm>

#include "../run.h"

namespace torchmask::cpu {
namespace {

// Writes the row that each aligned index selects. Running counters take the place of the two
// divisions in Indices::origin.
template <class Index, class Id>
void place_aligned(const Indices& indices, int64_t begin, int64_t end, Id* rows) {
  const auto* index = static_cast<const Index*>(indices.data);
  const int64_t step = indices.step.value(), per_batch = indices.per_batch.value(),
                batch_rows = indices.axis.value() * step;
  int64_t within = begin % per_batch, column = within % step;
  int64_t origin = begin / per_batch * batch_rows;
  for (int64_t j = begin; j < end; ++j) {
    rows[j] = origin + index[j] * step + column;
    if (++column == step) column = 0;
    if (++within == per_batch) within = 0, origin += batch_rows;
  }
}

// The fast path, for indices that are all in range, so that their IndexMode does not matter.
template <class Index>
bool copy_if_in_range(const job::Resolve& job, int64_t begin, int64_t end) {
  const auto* index = static_cast<const Index*>(job.indices.data);
  const uint64_t last = job.indices.axis.value() - 1;
  uint64_t signs = 0;
  for (int64_t j = begin; j < end; ++j) signs |= uint64_t(index[j]) | (last - index[j]);
  if (signs >> 63) return false;
  if (!job.rows.data) return true;
  const auto write = [&](auto* rows) {
    job.indices.aligned ? place_aligned<Index>(job.indices, begin, end, rows)
                        : void(std::copy(index + begin, index + end, rows + begin));
  };
  job.rows.wide ? write(static_cast<int64_t*>(job.rows.data))
                : write(static_cast<int32_t*>(job.rows.data));
  return true;
}

template <class Unsigned>
bool is_sorted(const job::FindDescent& job, int64_t begin, int64_t end) {
  while (begin < end && !job.falls_after<Unsigned>(begin)) ++begin;
  return begin == end;
}

}  // namespace

template <>
void run(const job::Resolve& job) {
  constexpr int64_t kBlock = 1024;
  const IndexType type = job.indices.type;
  const bool may_copy = type == IndexType::kInt32 || type == IndexType::kInt64;
  const auto try_copy =
      type == IndexType::kInt32 ? copy_if_in_range<int32_t> : copy_if_in_range<int64_t>;
  parallel_for(job.indices.count, grain_for(4), [&](int64_t begin, int64_t end) {
    const auto [indices, rows] = job;  // The compiler can see that the stores leave a copy alone.
    for (; begin < end; begin += kBlock) {
      const int64_t stop = lesser(begin + kBlock, end);
      if (may_copy && try_copy(job, begin, stop)) continue;
      for (int64_t j = begin; j < stop; ++j) {
        const int64_t row = indices.row(j);
        if (rows.data) rows.set(j, row);
      }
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

template <>
void run(const job::KeepLast& job) {
  const LastOfEach table = job.table;
  memset(table.slots.data, kNoRow, table.capacity * (table.slots.wide ? 8 : 4));
  for (int64_t member = 0; member < table.members; ++member) {
    if (const int64_t id = table.ids[member]; id != kNoRow)
      table.slots.set(table.find(id, [&](int64_t slot) { return table.slots[slot]; }), member);
  }
  parallel_for(table.members, grain_for(16), [&](int64_t begin, int64_t end) {
    for (int64_t member = begin; member < end; ++member) job.write(member);
  });
}

}  // namespace torchmask::cpu
