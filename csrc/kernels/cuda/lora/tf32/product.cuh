// What the three TF32 kernels share. In each, a lane holds a run of eight adjacent features of a
// token, which is one wide access. The order of a sum's terms is free, so those eight go to the
// tensor cores as they are, and the other operand is arranged to match.
#pragma once

#include "../kernels.h"
#include "matrix.cuh"

namespace torchmask::cuda {

constexpr int kRankTile = 16;

// The keep bits of a warp's patch of x, which is kWidth wide and has 1,024 elements. Each lane
// generates 32 adjacent ones.
template <int kWidth>
class PatchFlags {
 public:
  __device__ PatchFlags(const KeepRule& rule, int64_t features, int64_t top, int64_t left,
                        bool drops)
      : word_(!drops ? ~0u
                     : rule.bits((top + lane() / kLanes) * features + left + lane() % kLanes * 32,
                                 32)) {}

  // The keep bits of a run. Higher bits are arbitrary. The whole warp must call this.
  __device__ uint32_t at(int row, int run) const {
    return from_lane(word_, row * kLanes + run / 4) >> run % 4 * kRun;
  }

 private:
  static constexpr int kLanes = kWidth / 32;
  uint32_t word_;
};

// X is the type of x, and W that of w and y.
template <class X, class W, int kRankTilesOf>
struct Product {
  using XType = X;
  using WType = W;
  static constexpr int kRankTiles = kRankTilesOf;
  static constexpr bool kWideW = std::is_same_v<W, Float>;
  static constexpr bool kWideX = kWideW && std::is_same_v<X, Float>;

  // Wider weights need all of a thread's registers.
  static constexpr int resident_blocks(int threads) {
    return kRankTiles == 1 ? tuning::kProductThreads / threads : 1;
  }

  int64_t tokens, features;
  int rank;
  Matrix<X> x, x_out, addend;
  Matrix<W> w;
  BitsOf<W>*y, *y_out, *bias;
  SeededRule rule;
  float scale;

  explicit Product(const job::DropoutProduct& job)
      : tokens(job.tokens),
        features(job.features),
        rank(job.rank),
        x(job.x, tokens, features, features),
        x_out(job.x_out, tokens, features, features),
        addend(job.addend, tokens, features, job.addend_stride),
        w(job.w.data, rank, features, features),
        y(Operand<BitsOf<W>>(job.y).data),
        y_out(Operand<BitsOf<W>>(job.y_out).data),
        bias(Operand<BitsOf<W>>(job.bias).data),
        rule(job.rule),
        scale(job.scale) {}

  __device__ bool has_rank(int r) const { return r == 0 || r < rank; }

  // y[first + t, r], or zero outside y.
  __device__ BitsOf<W> load_y(int64_t first, int t, int r) const {
    return t < overlap(first, kWarp, tokens) && r < rank ? (y + first * rank)[t * rank + r] : 0;
  }

  // x, cast to the weight's type and dropped: by a product with zero, so that a NaN stays one. The
  // scale is left for the end, which keeps 16-bit values exact in TF32.
  __device__ static void drop(uint32_t keep, const RunOf<X>& run, float (&values)[kRun]) {
#pragma unroll
    for (int e = 0; e < kRun; ++e) values[e] = X::widen(run.get(e));
    if constexpr (sizeof(BitsOf<X>) > sizeof(BitsOf<W>)) {
      const auto cast = narrow<W>(values);
#pragma unroll
      for (int e = 0; e < kRun; ++e) values[e] = W::widen(cast.get(e));
    }
    // If all eight bits were tested, ptxas 13.1 and later would run out of predicates on Blackwell.
    values[0] *= static_cast<float>(keep & 1);
#pragma unroll
    for (int e = 1; e < kRun; ++e) {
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
      if (job.rank <= kRankTile) return body(Product<X, W, 1>(job));
      body(Product<X, W, job::DropoutProduct::kMaxRank / kRankTile>(job));
    }
  });
}

// The grid of both gradients: a warp takes a band of features over a span of tokens.
struct Bands {
  static constexpr int kBlockThreads = 128;
  static constexpr int kWidth = Slab<4>::kWidth;
  static constexpr int kStep = 16;  // Tokens.

  Divider bands;
  int64_t span, spans;

  // `rounds` is how many times over to fill the GPU.
  template <class Kernel>
  Bands(const job::DropoutProduct& job, Kernel kernel, int rounds)
      : bands(ceil_div(job.features, kWidth)) {
    int resident = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, kBlockThreads, 0));
    const int64_t warps = int64_t{rounds} * resident * multiprocessors() * kBlockThreads / kWarp;
    const int64_t wanted = greater<int64_t>(1, warps / bands.value());
    span = greater<int64_t>(4, ceil_div(job.tokens, wanted * kStep)) * kStep;
    spans = ceil_div(job.tokens, span);
  }

  int64_t blocks() const { return ceil_div(spans * bands.value(), kBlockThreads / kWarp); }
};

}  // namespace torchmask::cuda
