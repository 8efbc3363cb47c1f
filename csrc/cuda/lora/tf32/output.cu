// y_out = scale * drop(x) w^T + bias
#include "product.cuh"

namespace torchmask::cuda {
namespace {

constexpr int kGroups = 4;  // Groups of eight tokens, which share each fragment of w.
constexpr int kTokens = kGroups * 8;
constexpr int kBlockThreads = kProductWarps * kWarp;

// A block takes kTokens tokens, and its warps share out the features.
template <class Op>
__global__ __launch_bounds__(kBlockThreads,
                             Op::resident_blocks(kBlockThreads)) void output_kernel(const Op op) {
  using W = typename Op::WType;
  const int64_t first = int64_t{blockIdx.x} * kTokens;
  const KeepRule rule = op.rule.load();
  float sums[Op::kRankTiles][kGroups][4] = {};

  for (int64_t step = warp() * Slab<8>::kWidth; step < op.features;
       step += kProductWarps * Slab<8>::kWidth) {
    RunOf<typename Op::XType> runs[kGroups];
    RunOf<W> w[2];
    op.x.template load<8>(first, step, runs);
    op.w.template load<8>(0, step, w);
    const PatchFlags<Slab<8>::kWidth> keep(rule, op.features, first, step);
    float x[kGroups][kRun];
#pragma unroll
    for (int g = 0; g < kGroups; ++g)
      op.drop(keep.at(g * 8 + lane_group(), lane_in_group()), runs[g], x[g]);

#pragma unroll
    for (int tile = 0; tile < Op::kRankTiles; ++tile) {
      const int r = tile * kRankTile;
      if (!op.has_rank(r)) break;
      if (tile > 0) op.w.template load<8>(r, step, w);
#pragma unroll
      for (int e = 0; e < kRun; e += 2) {
        const float a[4] = {W::widen(w[0].get(e)), W::widen(w[1].get(e)), W::widen(w[0].get(e + 1)),
                            W::widen(w[1].get(e + 1))};
#pragma unroll
        for (int g = 0; g < kGroups; ++g) {
          mma<Op::kWideW, Op::kWideX>(sums[tile][g], a, {x[g][e], x[g][e + 1]});
        }
      }
    }
  }

  __shared__ float partial[kProductWarps][kTokens][kRankTile + 4];
#pragma unroll
  for (int tile = 0; tile < Op::kRankTiles; ++tile) {
    if (!op.has_rank(tile * kRankTile)) break;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        partial[warp()][g * 8 + lane_in_group() * 2 + c % 2][lane_group() + c / 2 * 8] =
            sums[tile][g][c];
      }
    }
    __syncthreads();  // Each output sums every warp's part.
    for (int k = threadIdx.x; k < kTokens * kRankTile; k += kBlockThreads) {
      const int token = k / kRankTile, r = tile * kRankTile + k % kRankTile;
      if (first + token >= op.tokens || r >= op.rank) continue;
      float sum[1] = {};
      for (int part = 0; part < kProductWarps; ++part)
        sum[0] += partial[part][token][k % kRankTile];
      sum[0] *= op.scale;
      if (op.bias) sum[0] += W::widen(op.bias[r]);
      op.y_out[(first + token) * op.rank + r] = narrow<W>(sum).get(0);
    }
    __syncthreads();  // The next tile overwrites the parts.
  }
}

}  // namespace

void compute_y_tf32(const job::DropoutProduct& job, const Queue& queue) {
  with_product(job, [&](auto op) {
    launch<kBlockThreads>(queue, output_kernel<decltype(op)>, ceil_div(job.tokens, kTokens), op);
  });
}

}  // namespace torchmask::cuda
