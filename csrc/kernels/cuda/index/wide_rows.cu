// A gather of rows that are wide enough to occupy whole warps, as bytes.
#include "wide_rows.h"

#include "../support/stage.cuh"
#include "../support/warp.cuh"

namespace torchmask::cuda {
namespace {

using Bytes = Vec<uint8_t>;

// The 16 bytes that start `shift` bytes into `low` and run on into `high`.
__device__ Bytes straddling(const Bytes& low, const Bytes& high, int shift) {
  uint32_t words[8];
#pragma unroll
  for (int w = 0; w < 4; ++w) words[w] = low.words[w], words[w + 4] = high.words[w];
#pragma unroll
  for (int w = 0; w < 6; ++w) words[w] = shift & 8 ? words[w + 2] : words[w];
#pragma unroll
  for (int w = 0; w < 5; ++w) words[w] = shift & 4 ? words[w + 1] : words[w];
  Bytes vec;
#pragma unroll
  for (int w = 0; w < 4; ++w) vec.words[w] = __funnelshift_r(words[w], words[w + 1], shift * 8);
  return vec;
}

struct WideRows {
  int64_t bytes;
  WarpGrid grid;
  Divider count;
  Indices indices;
  const uint8_t *input, *background;
  Constant constant;
  uint8_t* output;
};

// A warp copies a piece of a row. It stores aligned vectors, and where the source is not aligned
// with them, it cuts each from the two aligned vectors that hold it.
__global__ __launch_bounds__(kThreads) void wide_rows_kernel(const __grid_constant__ WideRows op) {
  constexpr int kVectors = tuning::kRowVectors;
  if (!op.grid.has_work()) return;
  const auto [r, piece] = op.grid.place();
  const auto [o, j] = op.count.divide(r);
  const int64_t row = op.indices.row(j);
  uint8_t* to = op.output + r * op.bytes;
  const uint8_t* from = row != kNoRow   ? op.input + (o * op.indices.rows + row) * op.bytes
                        : op.background ? op.background + r * op.bytes
                                        : nullptr;
  if (from == to) return;

  // The row's two ends go byte by byte, far enough in that no vector overhangs the source's row.
  const int shift = from ? (misalignment_of(from) - misalignment_of(to)) & 15 : 0;
  const int unaligned = -misalignment_of(to) & 15,
            head = unaligned < shift ? unaligned + 16 : unaligned;
  const int64_t tail = head + (op.bytes - head - (-shift & 15)) / 16 * 16;
  const int64_t first = head + (piece * kVectors * kWarp + lane()) * 16;

  Bytes low[kVectors], high[kVectors];
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    const int64_t i = first + u * kWarp * 16;
    low[u] = bit_cast<Bytes>(op.constant);
    if (from && i < tail) low[u] = Bytes::load_aligned(from + i - shift);
    if (shift && i < tail) high[u] = Bytes::load_aligned(from + i - shift + 16);
  }
  if (piece == 0) {
    const auto copy_byte = [&](int64_t i) {
      const int place = misalignment_of(to + i);
      to[i] = from ? from[i] : (place < 8 ? op.constant.low : op.constant.high) >> place % 8 * 8;
    };
    if (lane() < head) copy_byte(lane());
    if (tail + lane() < op.bytes) copy_byte(tail + lane());
  }
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    const int64_t i = first + u * kWarp * 16;
    if (i < tail) (shift ? straddling(low[u], high[u], shift) : low[u]).store_aligned(to + i);
  }
}

}  // namespace

void gather_wide_rows(const job::Gather& job, const Queue& queue) {
  const int64_t bytes = job.inner * job.element_size;
  const WarpGrid grid(job.outer * job.indices.count, bytes, tuning::kRowVectors * kWarp * 16);
  launch(queue, wide_rows_kernel, grid.blocks(),
         WideRows{bytes, grid, Divider(job.indices.count), job.indices,
                  static_cast<const uint8_t*>(job.input.data),
                  static_cast<const uint8_t*>(job.background.view.data), job.background.constant,
                  static_cast<uint8_t*>(job.output)});
}

}  // namespace torchmask::cuda
