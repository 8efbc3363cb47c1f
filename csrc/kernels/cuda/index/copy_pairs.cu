// A gather or a scatter of single elements, at any strides.
#include "pairs.cuh"

namespace torchmask::cuda {
namespace {

template <class T>
constexpr int kBatch = sizeof(T) < 8 ? tuning::kGatherElements : tuning::kScatterElements;

template <class T, class Int, bool kToTable>
__global__ __launch_bounds__(kThreads) void copy_pairs_kernel(
    const __grid_constant__ job::CopyPairs job) {
  using Element = Vec<T, 1>;
  OwnPairs<Int, kBatch<T>> own(job.pairs);
  own.find_rows();
  T *members = static_cast<T*>(job.pairs.members), *table = static_cast<T*>(job.pairs.table);
  Element values[kBatch<T>];
#pragma unroll
  for (int u = 0; u < kBatch<T>; ++u) {
    values[u] = Element::all(element_of<T>(job.fill));
    if (own.at[u].table == kNowhere<Int>) continue;
    values[u] =
        Element::load_aligned(kToTable ? members + own.at[u].member : table + own.at[u].table);
  }
#pragma unroll
  for (int u = 0; u < kBatch<T>; ++u) {
    if (kToTable ? own.at[u].table == kNowhere<Int> : !own.exists(u)) continue;
    values[u].store_aligned(kToTable ? table + own.at[u].table : members + own.at[u].member);
  }
}

}  // namespace

template <>
void run(const job::CopyPairs& job, const Queue& queue) {
  with_element(job.element_size, [&](auto element) {
    with_offset_type(job.pairs, [&](auto offset) {
      using T = decltype(element);
      using Int = decltype(offset);
      launch(queue,
             job.to_table ? copy_pairs_kernel<T, Int, true> : copy_pairs_kernel<T, Int, false>,
             ceil_div(job.pairs.numel, kThreads * kBatch<T>), job);
    });
  });
}

}  // namespace torchmask::cuda
