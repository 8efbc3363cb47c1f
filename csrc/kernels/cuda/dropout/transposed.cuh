// Dropout of a tensor whose row-major order runs along an outer dim of its memory, as in
// channels_last. In memory it is a matrix, and consecutive random numbers go down a column. A mask
// that is shared along an outer dim is the same case, with one number for many rows.
//
// A block takes a tile of the matrix. It makes the keep bits column by column, which uses most of
// each Philox call, and then reads the data row by row. The bits wait in shared memory, as bit
// row % 8 of byte [row / 8][column], so those of a vector lie in adjacent bytes.
#pragma once

#include "../support/vector.cuh"

namespace torchmask::cuda {

struct Tiles {
  static constexpr int kBand = 56, kMostBands = 64;  // Eight Philox calls cover any 56 rows.
  // A vector belongs to the tile that it starts in. It may run this far past that tile's last
  // column, and so wrap to the next row.
  static constexpr int kOverhang = 7;
  static constexpr int kBytes = kBand / 8 * (tuning::kTileColumns + kMostBands * kOverhang) + 8;

  job::Draws draws;
  Layout rows;  // From a row to the random number of its first column.
  int64_t height;
  uint32_t width;
  int tile_rows;
  // The tiles across the matrix, and the columns of each, without and with its overhang. A tile has
  // whole rows, or else a multiple of 8 columns.
  Divider across, columns, made;

  // The columns are the stream's `dims` innermost dims.
  Tiles(const job::Dropout& job, int dims)
      : draws(job.draws), rows(draws.positions.outer_dims(dims)) {
    width = draws.positions.inner_size(dims), height = job.numel / width;
    const int64_t parts = ceil_div(width, tuning::kTileColumns - 8);
    const int own = width <= tuning::kTileColumns ? width : ceil_div(width, 8 * parts) * 8;
    tile_rows = kBand * lesser(tuning::kTileColumns / own, kMostBands);
    across = Divider(ceil_div(width, own)), columns = Divider(own);
    made = Divider(lesser<int64_t>(own + kOverhang, width));
  }

  int64_t count() const { return ceil_div(height, tile_rows) * across.value(); }

  __device__ void make_bits(int64_t top, uint32_t left, int own_rows, uint8_t* bytes) const {
    const KeepRule rule = draws.rule.load();
    const uint32_t step = made.value(), pitch = columns.value() + kOverhang;
#pragma unroll 1
    for (uint32_t k = threadIdx.x; k < (own_rows + kBand - 1) / kBand * step; k += blockDim.x) {
      const auto [band, x] = made.divide(k);
      const bool wraps = left + x >= width;
      const int64_t row = top + band * kBand + wraps;
      const int64_t first = draws.first + draws.positions.offset(left + x - wraps * width);
      uint64_t bits =
          read_bits<uint64_t>(rows, row, overlap(row, kBand, height),
                              [&](int64_t at, int n) { return rule.bits(first + at, n); });
      // If the tile has whole rows, its overhang is its first columns again, a row further down.
      // No vector runs past a band's last row, so that row needs no bit from the next band.
#pragma unroll 1
      for (uint32_t place = x; place < pitch; place += step, bits >>= 1) {
#pragma unroll
        for (int b = 0; b < kBand / 8; ++b)
          bytes[(band * (kBand / 8) + b) * pitch + place] = bits >> 8 * b;
      }
    }
  }
};

template <class Op>
__global__ __launch_bounds__(
    tuning::kTileThreads,
    tuning::kResidentTiles) void transposed_dropout_kernel(const __grid_constant__ Op op,
                                                           const __grid_constant__ Tiles tiles) {
  constexpr int N = Op::kWidth, kBatch = tuning::kTileVectors, kStep = tuning::kTileThreads * N;
  __shared__ uint32_t stored[Tiles::kBytes / 4];
  const auto [down, across] = tiles.across.divide(uint32_t{blockIdx.x});
  const uint32_t columns = tiles.columns.value(), left = across * columns;
  const int64_t top = int64_t{down} * tiles.tile_rows, origin = top * tiles.width + left;
  const uint32_t rows = overlap(top, tiles.tile_rows, tiles.height);
  const uint32_t own_columns = overlap(left, columns, tiles.width);
  tiles.make_bits(top, left, rows, reinterpret_cast<uint8_t*>(stored));
  __syncthreads();  // Threads read bytes that others wrote.

  const auto drop_all = [&](const auto& valid_from) {
#pragma unroll 1
    for (uint32_t first = threadIdx.x * N; first < rows * columns; first += kBatch * kStep) {
      typename Op::template Loaded<N> loaded[kBatch];
      int64_t starts[kBatch];
      int places[kBatch];  // Of the first bit, or -1 for no vector.
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        auto [row, x] = tiles.columns.divide(first + u * kStep);
        x += -(row * tiles.width + x) % N;  // To the next aligned vector.
        starts[u] = origin + x + wide_product(row, tiles.width);
        places[u] = row < rows && x < own_columns
                        ? int((row / 8 * (columns + tiles.kOverhang) + x) * 8 + row % 8)
                        : -1;
        if (places[u] >= 0) loaded[u] = op.template load<N>(starts[u], valid_from(starts[u]));
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (places[u] < 0) continue;
        const uint32_t* word = stored + places[u] / 32;
        const uint32_t bits[] = {__funnelshift_r(word[0], word[1], places[u]),
                                 __funnelshift_r(word[1], word[2], places[u])};
        op.finish(starts[u], valid_from(starts[u]), loaded[u],
                  [&](int e) { return bits[e / 4] >> e % 4 * 8 & 1; });
      }
    }
  };
  if (op.aligned && (top + rows) * tiles.width + N <= op.numel)
    return drop_all([](int64_t) { return Whole{}; });
  drop_all([&](int64_t start) { return overlap(start, N, op.numel); });
}

// How many of the stream's innermost dims are columns, or 0 if the tensor is not such a matrix.
inline int column_dims(const Layout& stream) {
  for (int d = 1; d < stream.ndim && stream.strides[0] != 0 && stream.inner_size(d) <= INT32_MAX;
       ++d) {
    const bool is_shared = stream.strides[d] == 0 && stream.sizes[d].value() >= KeepRule::kBlock;
    if (stream.strides[d] == 1 || is_shared) return d;
  }
  return 0;
}

}  // namespace torchmask::cuda
