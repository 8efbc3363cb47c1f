// A file of its own, so that CUB compiles beside the other kernels.
#include "sort.h"

#include <cub/device/device_radix_sort.cuh>

#include "../support/launch.cuh"

namespace torchmask::cuda {
namespace {

template <class Number>
__global__ __launch_bounds__(kThreads) void list_rows_kernel(const Indices indices, Number* rows,
                                                             Number* order) {
  const int64_t j = grid_thread();
  if (j >= indices.count) return;
  const int64_t row = indices.row(j);
  rows[j] = row == kNoRow ? indices.axis.value() : row;
  order[j] = j;
}

}  // namespace

template <class Number>
SortedRows<Number> sort_rows(const Indices& indices, const Queue& queue) {
  const Number n = indices.count;
  cub::DoubleBuffer<Number> rows(queue.scratch<Number>(n), queue.scratch<Number>(n));
  cub::DoubleBuffer<Number> order(queue.scratch<Number>(n), queue.scratch<Number>(n));
  launch(queue, list_rows_kernel<Number>, ceil_div(n, kThreads), indices, rows.Current(),
         order.Current());

  const int bits = 64 - __builtin_clzll(indices.axis.value());
  size_t bytes = 0;
  const auto sort = [&](void* storage) {
    check(cub::DeviceRadixSort::SortPairs(storage, bytes, rows, order, n, 0, bits, queue.stream));
  };
  sort(nullptr);  // Only sets `bytes`.
  sort(queue.allocate(bytes));
  return {rows.Current(), order.Current()};
}

template SortedRows<uint32_t> sort_rows(const Indices&, const Queue&);
template SortedRows<uint64_t> sort_rows(const Indices&, const Queue&);

}  // namespace torchmask::cuda
