// The keep bits of a tensor whose row-major order runs along an outer dim of its memory, as in
// channels_last. In memory it is [rows, columns], and consecutive random numbers go down a column.
#pragma once

#include "../support/launch.cuh"

namespace torchmask::cuda {

struct TransposedDraws : job::Draws {
  Layout rows;  // From a row to the random number of its first column.
  int64_t height;
  Divider columns;
};

// As VectorFlags, for short rows. A block makes the bits of its elements column by column, so that
// it uses most of each Philox call, and its threads then read them row by row from shared memory.
template <int kVectors, int N>
class TransposedFlags {
  static constexpr int kElements = kThreads * kVectors * N;

 public:
  // The whole block must call this.
  __device__ TransposedFlags(const TransposedDraws& shape, const KeepRule& rule)
      : columns_(shape.columns) {
    const auto [top, skipped] = columns_.divide(int64_t{blockIdx.x} * kElements);
    skipped_ = skipped;
    const int rows =
        overlap(top, columns_.divide(skipped_ + kElements - 1).quotient + 1, shape.height);
    const uint32_t count = (rows + 31) / 32 * columns_.value();
#pragma unroll 1
    for (uint32_t w = threadIdx.x; w < count; w += kThreads) {
      const auto [band, column] = columns_.divide(w);
      const int64_t first = shape.first + shape.positions.run(column).offset;
      words()[w] = read_bits(shape.rows, top + band * 32, lesser<int>(32, rows - band * 32),
                             [&](int64_t at, int n) { return rule.bits(first + at, n); });
    }
    __syncthreads();  // Threads read words that others made.
    last_word_ = count - 1;
  }

  // Past the tensor's end they are arbitrary.
  __device__ uint32_t operator[](int u) const {
    const uint32_t width = columns_.value();
    auto [row, column] = columns_.divide(skipped_ + ((warp() * kVectors + u) * kWarp + lane()) * N);
    uint32_t bits = 0;
#pragma unroll
    for (int e = 0; e < N; ++e) {
      bits |= (words()[lesser(row / 32 * width + column, last_word_)] >> row % 32 & 1) << e;
      if (++column == width) column = 0, ++row;
    }
    return bits;
  }

 private:
  __device__ static uint32_t* words() {
    __shared__ uint32_t stored[kElements / 32 + 2 * tuning::kStagedColumns];
    return stored;
  }

  const Divider& columns_;
  uint32_t skipped_, last_word_;
};

}  // namespace torchmask::cuda
