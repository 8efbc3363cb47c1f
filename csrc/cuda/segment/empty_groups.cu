#include "empty_groups.h"

#include "../support/warp.cuh"

namespace torchmask::cuda {
namespace {

constexpr int kPartVectors = 4 * kWarp;

// A warp takes one part of 32 rows. Each lane finds out whether one of them is empty, and then all
// write those that are.
__global__ __launch_bounds__(kThreads) void empty_groups_kernel(const Segments segments,
                                                                const Divider rows,
                                                                int64_t all_rows, int64_t vectors,
                                                                const Divider parts,
                                                                const uint4* base, uint4* output) {
  const auto [batch, part] = parts.divide(grid_warp());
  const int64_t first = batch * kWarp, g = rows.divide(first + lane()).remainder;
  bool is_empty = first + lane() < all_rows;
  if (is_empty && segments.offsets.data) {
    is_empty = segments.offsets[g] == segments.offsets[g + 1];
  } else if (is_empty) {
    const int64_t k = count_below(segments.keys, segments.members, g);
    is_empty = k == segments.members || segments.keys[k] != g;
  }
  const int length = overlap(part * kPartVectors, kPartVectors, vectors);
  for (unsigned left = __ballot_sync(kAllLanes, is_empty); left; left &= left - 1) {
    const int64_t start = (first + __ffs(left) - 1) * vectors + part * kPartVectors + lane();
    uint4 row[kPartVectors / kWarp] = {};
#pragma unroll
    for (int u = 0; u < kPartVectors / kWarp; ++u) {
      if (base && u * kWarp + lane() < length) row[u] = base[start + u * kWarp];
    }
#pragma unroll
    for (int u = 0; u < kPartVectors / kWarp; ++u) {
      if (u * kWarp + lane() < length) output[start + u * kWarp] = row[u];
    }
  }
}

}  // namespace

void write_empty_groups(const job::Spmm& job, const Queue& queue) {
  const Segments& segments = job.segments;
  const int64_t rows = job.terms.outer * segments.rows, row_bytes = job.row_bytes();
  // Where rows are narrow, or nearly all empty, writing every one costs less than telling them
  // apart.
  const int64_t least_bytes =
      segments.offsets.data ? tuning::kSkippedRowBytesWithOffsets : tuning::kSkippedRowBytes;
  const bool writes_all = row_bytes < least_bytes || row_bytes % 16 != 0 ||
                          !Operand<char>(job.base).is_aligned() ||
                          segments.members * row_bytes < segments.rows * tuning::kSearchBytes;
  if (!writes_all) {
    const int64_t parts = ceil_div(row_bytes / 16, kPartVectors);
    launch(queue, empty_groups_kernel, ceil_div(ceil_div(rows, kWarp) * parts, kWarps), segments,
           Divider(segments.rows), rows, row_bytes / 16, Divider(parts),
           static_cast<const uint4*>(job.base), static_cast<uint4*>(job.output));
  } else if (job.base) {
    check(cudaMemcpyAsync(job.output, job.base, rows * row_bytes, cudaMemcpyDeviceToDevice,
                          queue.stream));
  } else {
    check(cudaMemsetAsync(job.output, 0, rows * row_bytes, queue.stream));
  }
}

}  // namespace torchmask::cuda
