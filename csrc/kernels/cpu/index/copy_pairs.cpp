// A gather or a scatter of single elements, at any strides.
#include <algorithm>

#include "pairs.h"

namespace torchmask::cpu {
namespace {

template <class T>
struct Gatherer {
  T* members;
  const T* table;
  T fill;

  static void one(T& member, const T& element) { member = element; }
  static void row(T* members, const T* elements, int64_t n) { std::copy_n(elements, n, members); }
  void none(T& member) const { member = fill; }
};

template <class T>
struct Putter {
  const T* members;
  T* table;

  static void one(const T& member, T& element) { element = member; }
  static void row(const T* members, T* elements, int64_t n) { std::copy_n(members, n, elements); }
  static void none(const T&) {}
};

}  // namespace

template <>
void run(const job::CopyPairs& job) {
  with_element(job.element_size, [&](auto element) {
    using T = decltype(element);
    const Pairs& pairs = job.pairs;
    T *members = static_cast<T*>(pairs.members), *table = static_cast<T*>(pairs.table);
    parallel_for(
        pairs.numel, grain_for(greater<int>(8, sizeof(T))), [&](int64_t begin, int64_t end) {
          job.to_table ? for_each_pair(pairs, begin, end, Putter<T>{members, table})
                       : for_each_pair(pairs, begin, end,
                                       Gatherer<T>{members, table, element_of<T>(job.fill)});
        });
  });
}

}  // namespace torchmask::cpu
