#include "../support/warp.cuh"
#include "wide_rows.h"

namespace torchmask::cuda {
namespace {

template <class T, class Index, class Map>
struct Gather {
  int64_t outer, numel;
  Divider inner, count;
  Indices indices;
  Operand<T, Map> input, background;
  Constant constant;
  Operand<T> output;

  __device__ Index index(int64_t j) const { return static_cast<const Index*>(indices.data)[j]; }
};

constexpr int kBatch = tuning::kGatherElements;

// Finds the input offsets of a thread's kBatch output elements, which start at `first` and lie 32
// apart. Lanes past the output's end get offsets that are safe to read.
struct LocateEach {
  template <class Op, class Offset>
  __device__ static void locate(const Op& op, Offset first, Offset (&sources)[kBatch]) {
    const Offset numel = op.numel, inner = op.inner.value(), rows = op.indices.rows;
    decltype(op.index(0)) index[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      auto [j, column] = op.inner.divide(lesser<Offset>(first + u * kWarp, numel - 1));
      if (op.outer > 1) {
        const auto [o, within] = op.count.divide(j);
        j = within;
        column += o * rows * inner;
      }
      index[u] = op.index(j);
      sources[u] = column;
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int64_t row = op.indices.resolve(index[u]);
      sources[u] = row == kNoRow ? kNowhere<Offset> : sources[u] + Offset(row) * inner;
    }
  }
};

// The same, for when a warp's elements span at most 32 rows. Each lane then resolves one index, and
// shares it by shuffles.
struct LocateRows {
  static bool serves(int64_t inner) { return inner * (kWarp - 1) >= kBatch * kWarp; }

  template <class Op>
  __device__ static void locate(const Op& op, uint32_t first, uint32_t (&sources)[kBatch]) {
    const uint32_t begin = first - lane();
    const uint32_t last = lesser<uint32_t>(begin + kBatch * kWarp, op.numel) - 1;
    const auto [first_row, skipped] = op.inner.divide(begin);
    const auto [o, j] = op.count.divide(lesser(first_row + lane(), op.inner.divide(last).quotient));
    const int64_t row = op.indices.resolve(op.index(j));
    const uint32_t own =
        row == kNoRow ? kNowhere<uint32_t> : (o * op.indices.rows + row) * op.inner.value();
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const auto [owner, column] = op.inner.divide(skipped + u * kWarp + lane());
      const uint32_t start = from_lane(own, owner);
      sources[u] = start == kNowhere<uint32_t> ? start : start + column;
    }
  }
};

// Adjacent lanes write adjacent elements, so the reads of one row coalesce. At one element a lane
// the kernel is bound by instructions, so offsets are 32 bits wide where they fit.
template <class T, class Index, class Map, class Offset, class Locator>
__global__ __launch_bounds__(kThreads) void gather_kernel(
    const __grid_constant__ Gather<T, Index, Map> op) {
  const Offset numel = op.numel, first = vector_start<kBatch, 1>(0);
  Offset sources[kBatch];
  Locator::locate(op, first, sources);

  Vec<T, 1> values[kBatch];
  bool changes[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    const Offset i = first + u * kWarp;
    changes[u] = i < numel;
    if (sources[u] != kNowhere<Offset>) {
      values[u] = Vec<T, 1>::load_aligned(&op.input[sources[u]]);
    } else if (!op.background.data) {
      values[u] = Vec<T, 1>::all(element_of<T>(op.constant));
    } else if (changes[u] &= op.background.data != op.output.data) {
      values[u] = Vec<T, 1>::load_aligned(&op.background[i]);
    }
  }
  T* out = op.output.data + first;
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    if (changes[u]) values[u].store_aligned(out + u * kWarp);
  }
}

template <class T, class Index, class Map>
void launch_gather(const job::Gather& job, const Queue& queue) {
  const int64_t count = job.indices.count;
  const Gather<T, Index, Map> op{job.outer,
                                 job.outer * count * job.inner,
                                 Divider(job.inner),
                                 Divider(count),
                                 job.indices,
                                 Operand<T, Map>(job.input),
                                 Operand<T, Map>(job.background.view),
                                 job.background.constant,
                                 Operand<T>(job.output)};
  auto kernel = gather_kernel<T, Index, Map, int64_t, LocateEach>;
  if constexpr (std::is_same_v<Map, Flat>) {
    if (job.outer * greater(count, job.indices.rows) * job.inner <= INT32_MAX) {
      kernel = LocateRows::serves(job.inner) ? gather_kernel<T, Index, Map, uint32_t, LocateRows>
                                             : gather_kernel<T, Index, Map, uint32_t, LocateEach>;
    }
  }
  launch(queue, kernel, ceil_div(op.numel, kThreads * kBatch), op);
}

}  // namespace

template <>
void run(const job::Gather& job, const Queue& queue) {
  const bool flat = all_flat(job.input, job.background.view);
  if (flat && job.inner * job.element_size >= job.kWideRowBytes)
    return gather_wide_rows(job, queue);
  with_element(job.element_size, [&](auto element) {
    with_map(flat, [&](auto map) {
      using T = decltype(element);
      using Map = typename decltype(map)::type;
      job.indices.type == IndexType::kInt32 ? launch_gather<T, int32_t, Map>(job, queue)
                                            : launch_gather<T, int64_t, Map>(job, queue);
    });
  });
}

}  // namespace torchmask::cuda
