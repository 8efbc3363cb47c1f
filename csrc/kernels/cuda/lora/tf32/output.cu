// y_out = scale * drop(x) w^T + bias
#include "product.cuh"

namespace torchmask::cuda {
namespace {

constexpr int kProductWarps = 8;
constexpr int kGroups = 4;  // Groups of eight tokens, which share each fragment of w.
constexpr int kTokens = kGroups * 8;
constexpr int kBlockThreads = kProductWarps * kWarp;

// With several bands, each leaves its own sums, [bands, tokens, rank].
struct Grid {
  Divider bands;
  int64_t band_width;
  float* parts;
};

// A block takes kTokens tokens over a band of features, which its warps share out.
template <class Op>
__global__ __launch_bounds__(kBlockThreads, Op::resident_blocks(kBlockThreads)) void output_kernel(
    const Op op, const Grid grid) {
  using W = typename Op::WType;
  const auto [place, band] = grid.bands.divide(blockIdx.x);
  const int64_t first = int64_t{place} * kTokens, left = band * grid.band_width;
  const int64_t right = lesser(left + grid.band_width, op.features);
  const KeepRule rule = op.rule.load();
  float sums[Op::kRankTiles][kGroups][4] = {};

  for (int64_t step = left + warp() * Slab<8>::kWidth; step < right;
       step += kProductWarps * Slab<8>::kWidth) {
    RunOf<typename Op::XType> runs[kGroups];
    RunOf<W> w[2];
    op.x.template load<8>(first, step, runs);
    op.w.template load<8>(0, step, w);
    const PatchFlags<Slab<8>::kWidth> keep(rule, op.features, first, step, !rule.keeps_all());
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
      if (grid.parts) {
        grid.parts[(band * op.tokens + first + token) * op.rank + r] = sum[0];
        continue;
      }
      sum[0] *= op.scale;
      if (op.bias) sum[0] += W::widen(op.bias[r]);
      op.y_out[(first + token) * op.rank + r] = narrow<W>(sum).get(0);
    }
    __syncthreads();  // The next tile overwrites the parts.
  }
}

}  // namespace

void compute_y_tf32(const job::DropoutProduct& job, const Queue& queue) {
  constexpr int kRound = kProductWarps * Slab<8>::kWidth;
  const int64_t places = ceil_div(job.tokens, kTokens);
  const int64_t wanted =
      greater<int64_t>(1, multiprocessors() * tuning::kProductThreads / kBlockThreads / places);
  const int64_t width =
      greater<int64_t>(tuning::kLeastBandWidth, ceil_div(job.features, wanted * kRound) * kRound);
  const int64_t bands = ceil_div(job.features, width);
  const Grid grid{Divider(bands), width,
                  bands > 1 ? queue.scratch<float>(bands * job.tokens * job.rank) : nullptr};
  with_product(job, [&](auto op) {
    launch<kBlockThreads>(queue, output_kernel<decltype(op)>, places * bands, op, grid);
  });
  if (bands > 1) finish_sums(job, {grid.parts, bands}, {}, queue);
}

}  // namespace torchmask::cuda
