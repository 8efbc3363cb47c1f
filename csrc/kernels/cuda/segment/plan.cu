// Sorting members into groups, and converting between the groups' ids and their offsets.
#include <cub/device/device_radix_sort.cuh>

#include "../support/launch.cuh"

namespace torchmask::cuda {
namespace {

__global__ __launch_bounds__(kThreads) void number_members_kernel(const Integers members,
                                                                  int64_t count) {
  for (int u = 0; u < 4; ++u) {
    const int64_t j = vector_start<4, 1>(u);
    if (j < count) members.set(j, j);
  }
}

// Only the bits that `size` needs are sorted. Those of kNoRow are all ones, which no id has.
template <class Id>
void sort(const job::Sort& job, const Queue& queue) {
  Id* members = queue.scratch<Id>(job.members);
  launch(queue, number_members_kernel, ceil_div(job.members, 4 * kThreads),
         Integers{members, job.ids.wide}, job.members);
  size_t bytes = 0;
  const auto sort_pairs = [&](void* storage) {
    check(cub::DeviceRadixSort::SortPairs(
        storage, bytes, static_cast<const Id*>(job.ids.data), static_cast<Id*>(job.keys.data),
        members, static_cast<Id*>(job.order.data), static_cast<Id>(job.members), 0,
        64 - __builtin_clzll(job.size | 1), queue.stream));
  };
  sort_pairs(nullptr);  // Only sets `bytes`.
  sort_pairs(queue.scratch<char>(bytes));
}

__global__ __launch_bounds__(kThreads) void find_offsets_kernel(const job::FindOffsets job) {
  const int64_t g = grid_thread();
  if (g <= job.size) job.offsets.set(g, count_below(job.keys, job.members, g));
}

__global__ __launch_bounds__(kThreads) void find_ids_kernel(const job::FindIds job) {
  const int64_t i = grid_thread();
  if (i <= job.size) job.copy_offset(i);
  if (i < job.members) job.ids.set(i, job.id_of(i));
}

}  // namespace

template <>
void run(const job::Sort& job, const Queue& queue) {
  job.ids.wide ? sort<uint64_t>(job, queue) : sort<uint32_t>(job, queue);
}

template <>
void run(const job::FindOffsets& job, const Queue& queue) {
  launch(queue, find_offsets_kernel, ceil_div(job.size + 1, kThreads), job);
}

template <>
void run(const job::FindIds& job, const Queue& queue) {
  launch(queue, find_ids_kernel, ceil_div(greater(job.size + 1, job.members), kThreads), job);
}

}  // namespace torchmask::cuda
