// Sorting members into groups, and converting between the groups' ids and their offsets.
#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "../run.h"

namespace torchmask::cpu {
namespace {

// A radix sort from the lowest digit. The list is cut into blocks, each with a histogram of its
// own, so that threads can share a pass and keep it stable.
template <class Id>
void radix_sort(const job::Sort& job) {
  const int64_t n = job.members;
  if (const Id* ids = static_cast<const Id*>(job.ids.data); std::is_sorted(ids, ids + n)) {
    std::copy_n(ids, n, static_cast<Id*>(job.keys.data));
    return std::iota(static_cast<Id*>(job.order.data), static_cast<Id*>(job.order.data) + n, 0);
  }
  const int bits = 64 - __builtin_clzll(job.size | 1);
  const int passes = ceil_div(bits, lesser(tuning::kSortDigitBits, 64 - __builtin_clzll(n | 8)));
  const int digit_bits = ceil_div(bits, passes), digits = 1 << digit_bits;
  const int64_t blocks = lesser<int64_t>(tuning::kSortBlocks, ceil_div(n, grain_for(sizeof(Id))));
  const int64_t block_size = ceil_div(n, blocks);

  const std::unique_ptr<Id[]> spare(new Id[passes > 1 ? 2 * n : 0]);
  std::vector<int64_t> places(blocks * digits);
  const Id *keys = static_cast<const Id*>(job.ids.data), *order = nullptr;
  for (int pass = 0; pass < passes; ++pass) {
    const bool to_spare = (passes - pass) % 2 == 0;  // The last pass writes the outputs.
    Id* next_keys = to_spare ? spare.get() : static_cast<Id*>(job.keys.data);
    Id* next_order = to_spare ? spare.get() + n : static_cast<Id*>(job.order.data);
    const auto for_each_key = [&](const auto& body) {
      parallel_for(blocks, 1, [&](int64_t first, int64_t last) {
        const int shift = pass * digit_bits, mask = digits - 1;
        for (int64_t block = first; block < last; ++block) {
          int64_t* own = places.data() + block * digits;
          for (int64_t k = block * block_size, end = lesser(n, k + block_size); k < end; ++k) {
            body(k, own[keys[k] >> shift & mask]);
          }
        }
      });
    };
    std::fill(places.begin(), places.end(), 0);
    for_each_key([](int64_t, int64_t& count) { ++count; });
    for (int64_t digit = 0, total = 0; digit < digits; ++digit) {
      for (int64_t block = 0; block < blocks; ++block) {
        total += std::exchange(places[block * digits + digit], total);
      }
    }
    for_each_key([=](int64_t k, int64_t& place) {
      next_keys[place] = keys[k];
      next_order[place++] = order ? order[k] : k;
    });
    keys = next_keys, order = next_order;
  }
}

}  // namespace

template <>
void run(const job::Sort& job) {
  job.ids.wide ? radix_sort<uint64_t>(job) : radix_sort<uint32_t>(job);
}

template <>
void run(const job::FindOffsets& job) {
  const int64_t work = sizeof(int32_t) * (1 + job.members / (job.size + 1));
  parallel_for(job.size + 1, grain_for(work), [&](int64_t begin, int64_t end) {
    int64_t k = count_below(job.keys, job.members, begin);
    for (uint64_t g = begin; g < static_cast<uint64_t>(end); ++g) {
      while (k < job.members && static_cast<uint64_t>(job.keys[k]) < g) ++k;
      job.offsets.set(g, k);
    }
  });
}

template <>
void run(const job::FindIds& job) {
  for (int64_t g = 0; g <= job.size; ++g) job.copy_offset(g);
  if (*job.fault) return;
  parallel_for(job.members, grain_for(sizeof(int32_t)), [&](int64_t begin, int64_t end) {
    int64_t next = count_below(job.given, job.size + 1, begin + 1);
    for (const Integers ids = job.ids; begin < end; ++next) {
      const int64_t id = next > job.size ? kNoRow : next - 1;
      for (const int64_t stop = id == kNoRow ? end : lesser(end, job.given[next]); begin < stop;
           ++begin)
        ids.set(begin, id);
    }
  });
}

}  // namespace torchmask::cpu
