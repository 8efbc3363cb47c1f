// A gather or a scatter of single elements, at any strides.
#include <algorithm>

#include "pairs.h"

namespace torchmask::cpu {

template <>
void run(const job::CopyPairs& job) {
  with_element(job.element_size, [&](auto element) {
    using T = decltype(element);
    const Pairs& pairs = job.pairs;
    T *members = static_cast<T*>(pairs.members), *table = static_cast<T*>(pairs.table);
    parallel_for(
        pairs.numel, grain_for(greater<int>(8, sizeof(T))), [&](int64_t begin, int64_t end) {
          if (job.to_table) {
            return for_each_pair(
                pairs, begin, end, members, table,
                [](const T* from, T* to) {
                  if (to) *to = *from;
                },
                [](const T* from, T* to, int64_t n) { std::copy_n(from, n, to); });
          }
          for_each_pair(
              pairs, begin, end, members, table,
              [fill = element_of<T>(job.fill)](T* to, const T* from) { *to = from ? *from : fill; },
              [](T* to, const T* from, int64_t n) { std::copy_n(from, n, to); });
        });
  });
}

}  // namespace torchmask::cpu
