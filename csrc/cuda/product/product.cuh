// What the three kernels of job::DropoutProduct share. In each, a lane holds eight adjacent
// features of a token: one wide access and one Philox call. The order of a sum's terms is free, so
// those eight go to the tensor cores as they lie, with the other operand arranged to match.
#pragma once

#include "../floats.cuh"
#include "mma.cuh"

namespace torchmask::cuda {

constexpr int kRun = KeepRule::kBlock;
constexpr int kRankTile = 16;

// X is the type of x, and W that of w and y.
template <class X, class W, int kRankTilesOf>
struct Product : job::DropoutProduct {
  using XType = X;
  using WType = W;
  static constexpr int kRankTiles = kRankTilesOf;
  static constexpr bool kWideW = std::is_same_v<W, Float>;
  static constexpr bool kWideX = kWideW && std::is_same_v<X, Float>;

  __device__ bool has_rank(int r) const { return r == 0 || r < rank; }

  // Outside the matrices, loads give zeros.
  __device__ int valid(int64_t row, int64_t rows, int64_t f) const {
    return row < rows ? overlap(f, kRun, features) : 0;
  }

  __device__ Vec<BitsOf<X>, kRun> load_x(int64_t t, int64_t f) const {
    return Operand<BitsOf<X>>(x).template load<kRun>(t * features + f, valid(t, tokens, f));
  }

  __device__ Vec<BitsOf<W>, kRun> load_w(int r, int64_t f) const {
    return Operand<BitsOf<W>>(w).template load<kRun>(r * features + f, valid(r, rank, f));
  }

  __device__ BitsOf<W> load_y(int64_t t, int r) const {
    return t < tokens && r < rank ? static_cast<const BitsOf<W>*>(y)[t * rank + r] : 0;
  }

  __device__ uint32_t keep_bits(const KeepRule& loaded, int64_t t, int64_t f) const {
    uint32_t bits = 0;
    int done = 0;
#pragma unroll 1
    do {  // Twice only where rows do not start on a Philox block.
      const BitString found = loaded.bits_from(t * features + f + done);
      bits |= found.bits << done;
      done += found.length;
    } while (done < kRun);
    return bits;
  }

  // x, cast to the weight's type and dropped: by a product with zero, so that a NaN stays one. The
  // scale is left for the end, which keeps 16-bit values exact in TF32.
  __device__ static void drop(uint32_t keep, const Vec<BitsOf<X>, kRun>& run,
                              float (&values)[kRun]) {
#pragma unroll
    for (int e = 0; e < kRun; ++e) values[e] = X::widen(run.get(e));
    if constexpr (sizeof(BitsOf<X>) > sizeof(BitsOf<W>)) {
      const auto cast = narrow<W>(values);
#pragma unroll
      for (int e = 0; e < kRun; ++e) values[e] = W::widen(cast.get(e));
    }
#pragma unroll
    for (int e = 0; e < kRun; ++e) {
      if (!(keep >> e & 1)) values[e] *= 0.0f;
    }
  }
};

template <class Body>
void with_product(const job::DropoutProduct& job, const Body& body) {
  with_real_pair(job.x_type, job.type, [&](auto x, auto w) {
    using X = decltype(x);
    using W = decltype(w);
    if constexpr (!std::is_same_v<X, Double>) {
      if (job.rank <= kRankTile) return body(Product<X, W, 1>{job});
      body(Product<X, W, job::DropoutProduct::kMaxRank / kRankTile>{job});
    }
  });
}

// The grid of both gradients: a warp takes a band of features over a span of tokens.
struct Bands {
  static constexpr int kBlockThreads = 128;
  static constexpr int kWidth = 8 * kRun;
  static constexpr int kStep = 16;  // Tokens.

  Divider bands;
  int64_t span, spans;

  // `rounds` is how many times over to fill the GPU.
  template <class Kernel>
  Bands(const job::DropoutProduct& job, Kernel kernel, int rounds, const Queue& queue)
      : bands(ceil_div(job.features, kWidth)) {
    int resident = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, kBlockThreads, 0));
    const int64_t warps =
        int64_t{rounds} * resident * queue.multiprocessors * kBlockThreads / kWarp;
    const int64_t wanted = greater<int64_t>(1, warps / bands.value());
    span = greater<int64_t>(4, ceil_div(job.tokens, wanted * kStep)) * kStep;
    spans = ceil_div(job.tokens, span);
  }

  int64_t blocks() const { return ceil_div(spans * bands.value(), kBlockThreads / kWarp); }
};

void compute_x(const job::DropoutProduct& job, const Queue& queue);
void compute_w(const job::DropoutProduct& job, const Queue& queue);

}  // namespace torchmask::cuda
