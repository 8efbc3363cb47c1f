// A file of its own, so that CUB compiles beside the other kernels.
#include "sort.h"

#include <cub/device/device_radix_sort.cuh>

#include "launch.cuh"

namespace torchmask::cuda {
namespace {

__global__ __launch_bounds__(kThreads) void list_rows_kernel(const Indices indices, uint64_t* rows,
                                                             int64_t* order) {
  const int64_t j = grid_thread();
  if (j >= indices.count) return;
  const int64_t row = indices.row(j);
  rows[j] = row == kNoRow ? indices.axis.value() : row;
  order[j] = j;
}

}  // namespace

SortedRows sort_rows(const Indices& indices, const Queue& queue) {
  const int64_t n = indices.count;
  cub::DoubleBuffer<uint64_t> rows(queue.scratch<uint64_t>(n), queue.scratch<uint64_t>(n));
  cub::DoubleBuffer<int64_t> order(queue.scratch<int64_t>(n), queue.scratch<int64_t>(n));
  launch(queue, list_rows_kernel, ceil_div(n, kThreads), indices, rows.Current(), order.Current());

  const int bits = 64 - __builtin_clzll(indices.axis.value());
  size_t bytes = 0;
  const auto sort = [&](void* storage) {
    check(cub::DeviceRadixSort::SortPairs(storage, bytes, rows, order, n, 0, bits, queue.stream));
  };
  sort(nullptr);  // Only sets `bytes`.
  sort(queue.allocate(bytes));
  return {rows.Current(), order.Current()};
}

}  // namespace torchmask::cuda
