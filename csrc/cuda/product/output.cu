// y = dropout(x) w^T + bias
#include "product.cuh"

namespace torchmask::cuda {
namespace {

constexpr int kGroups = 4;  // Of eight tokens; a fragment of w serves them all.
constexpr int kTokens = kGroups * 8;

// A block takes kTokens tokens, and its warps share out the features.
template <class Op>
__global__ __launch_bounds__(kThreads) void output_kernel(const Op op) {
  using W = typename Op::WType;
  const int64_t first = int64_t{blockIdx.x} * kTokens;
  const KeepRule rule = op.rule.load();
  float sums[Op::kRankTiles][kGroups][4] = {};

  for (int64_t step = warp() * 4 * kRun; step < op.features; step += kWarps * 4 * kRun) {
    const int64_t f = step + quad() * kRun;
    decltype(op.load_x(0, 0)) runs[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) runs[g] = op.load_x(first + g * 8 + group(), f);
    auto top = op.load_w(group(), f), bottom = op.load_w(group() + 8, f);
    uint32_t keep[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) keep[g] = op.keep_bits(rule, first + g * 8 + group(), f);
    float x[kGroups][kRun];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) op.drop(keep[g], runs[g], x[g]);

#pragma unroll
    for (int tile = 0; tile < Op::kRankTiles; ++tile) {
      const int r = tile * kRankTile;
      if (!op.has_rank(r)) break;
      if (tile > 0) top = op.load_w(r + group(), f), bottom = op.load_w(r + group() + 8, f);
#pragma unroll
      for (int e = 0; e < kRun; e += 2) {
        const float a[4] = {W::widen(top.get(e)), W::widen(bottom.get(e)), W::widen(top.get(e + 1)),
                            W::widen(bottom.get(e + 1))};
#pragma unroll
        for (int g = 0; g < kGroups; ++g) {
          mma<Op::kWideW, Op::kWideX>(sums[tile][g], a, {x[g][e], x[g][e + 1]});
        }
      }
    }
  }

  __shared__ float partial[kWarps][kTokens][kRankTile + 4];
#pragma unroll
  for (int tile = 0; tile < Op::kRankTiles; ++tile) {
    if (!op.has_rank(tile * kRankTile)) break;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        partial[warp()][g * 8 + quad() * 2 + c % 2][group() + c / 2 * 8] = sums[tile][g][c];
      }
    }
    __syncthreads();  // Each output sums every warp's part.
    for (int k = threadIdx.x; k < kTokens * kRankTile; k += kThreads) {
      const int token = k / kRankTile, r = tile * kRankTile + k % kRankTile;
      if (first + token >= op.tokens || r >= op.rank) continue;
      float sum[1] = {};
      for (int part = 0; part < kWarps; ++part) sum[0] += partial[part][token][k % kRankTile];
      sum[0] *= op.scale;
      if (op.bias) sum[0] += W::widen(static_cast<const BitsOf<W>*>(op.bias)[r]);
      static_cast<BitsOf<W>*>(op.y)[(first + token) * op.rank + r] = narrow<W>(sum).get(0);
    }
    __syncthreads();  // The next tile overwrites the parts.
  }
}

}  // namespace

template <>
void run(const job::DropoutProduct& job, const Queue& queue) {
  if (job.result == job::DropoutProduct::kX) return compute_x(job, queue);
  if (job.result == job::DropoutProduct::kW) return compute_w(job, queue);
  with_product(job, [&](auto op) {
    launch(queue, output_kernel<decltype(op)>, ceil_div(job.tokens, kTokens), op);
  });
}

}  // namespace torchmask::cuda
