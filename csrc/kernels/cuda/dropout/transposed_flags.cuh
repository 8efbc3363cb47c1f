// The keep bits of a tensor whose row-major order runs along an outer dim of its memory, as in
// channels_last. In memory it is [rows, columns], and consecutive random numbers go down a column.
#pragma once

#include "../support/vector.cuh"

namespace torchmask::cuda {

struct TransposedDraws : job::Draws {
  Layout rows;  // From a row to the random number of its first column.
  int64_t height;
  Divider columns;
};

// As VectorFlags, for short rows. A block makes the bits of its elements column by column, so that
// it uses most of each Philox call, and lays them out in shared memory as one byte an element.
template <int kVectors, int N>
class TransposedFlags {
  static constexpr uint32_t kElements = kThreads * kVectors * N;

 public:
  // The whole block must call this.
  __device__ TransposedFlags(const TransposedDraws& shape, const KeepRule& rule) {
    const auto [top, skipped] = shape.columns.divide(int64_t{blockIdx.x} * kElements);
    const uint32_t width = shape.columns.value();
    const int rows = overlap(
        top, shape.columns.divide(uint32_t(skipped) + kElements - 1).quotient + 1, shape.height);
#pragma unroll 1
    for (uint32_t word = threadIdx.x; word < (rows + 31) / 32 * width; word += kThreads) {
      const auto [band, column] = shape.columns.divide(word);
      const int64_t first = shape.first + shape.positions.offset(column);
      const int count = lesser<int>(32, rows - band * 32);
      uint32_t bits = read_bits(shape.rows, top + band * 32, count,
                                [&](int64_t at, int n) { return rule.bits(first + at, n); });
      // For an element before the block's first, this underflows and so fails the test below.
      uint32_t place = band * 32 * width + column - skipped;
#pragma unroll 8
      for (int row = 0; row < count; ++row, place += width, bits >>= 1) {
        if (place < kElements) bytes()[place] = bits;
      }
    }
    __syncthreads();  // Threads read bytes that others wrote.
  }

  // Past the tensor's end they are arbitrary.
  __device__ uint32_t operator[](int u) const {
    const uint8_t* own = bytes() + ((warp() * kVectors + u) * kWarp + lane()) * N;
    return truth_bits(Vec<uint8_t, N>::load_aligned(own), 0x01010101);
  }

 private:
  __device__ static uint8_t* bytes() {
    __shared__ uint4 stored[kElements / 16];
    return reinterpret_cast<uint8_t*>(stored);
  }
};

}  // namespace torchmask::cuda
