// w_out = scale * y^T drop(x)
#include "product.cuh"

namespace torchmask::cuda {
namespace {

// Each span of tokens leaves its own sums, [spans, rank, features], so their order is fixed.
template <class Op>
__global__ __launch_bounds__(
    Bands::kBlockThreads,
    Op::resident_blocks(Bands::kBlockThreads)) void weight_parts_kernel(const Op op,
                                                                        const Bands grid,
                                                                        float* parts) {
  using W = typename Op::WType;
  constexpr int kGroups = Bands::kStep / 8;
  const auto [span, band] = grid.bands.divide(grid_warp());
  if (span >= grid.spans) return;
  const int64_t left = band * Bands::kWidth;
  const int64_t end = lesser((span + 1) * grid.span, op.tokens);
  const KeepRule rule = op.rule.load();
  float sums[Op::kRankTiles][kRun][4] = {};

  for (int64_t step = span * grid.span; step < end; step += Bands::kStep) {
    RunOf<typename Op::XType> runs[kGroups * 2];
    op.x.template load<4>(step, left, runs);
    BitsOf<W> y[kGroups][Op::kRankTiles][4];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
#pragma unroll
      for (int k = 0; k < Op::kRankTiles * 4; ++k) {
        y[g][k / 4][k % 4] = op.load_y(step, g * 8 + k / 2 % 2 * 4 + lane_in_group(),
                                       k / 4 * kRankTile + k % 2 * 8 + lane_group());
      }
    }
    const PatchFlags<Bands::kWidth> keep(rule, op.features, step, left, !rule.keeps_all());

#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      float x[2][kRun];
      op.drop(keep.at(g * 8 + lane_in_group(), lane_group()), runs[g * 2], x[0]);
      op.drop(keep.at(g * 8 + 4 + lane_in_group(), lane_group()), runs[g * 2 + 1], x[1]);
#pragma unroll
      for (int tile = 0; tile < Op::kRankTiles; ++tile) {
        if (!op.has_rank(tile * kRankTile)) break;
        const auto& bits = y[g][tile];
        const float a[4] = {W::widen(bits[0]), W::widen(bits[1]), W::widen(bits[2]),
                            W::widen(bits[3])};
#pragma unroll
        for (int e = 0; e < kRun; ++e)
          mma<Op::kWideW, Op::kWideX>(sums[tile][e], a, {x[0][e], x[1][e]});
      }
    }
  }

#pragma unroll
  for (int k = 0; k < Op::kRankTiles * 4; ++k) {
    const int tile = k / 4, c = k % 4;
    const int r = tile * kRankTile + c / 2 * 8 + lane_group();
    const int64_t column = left + (lane_in_group() * 2 + c % 2) * kRun;
    float run[kRun];
#pragma unroll
    for (int e = 0; e < kRun; ++e) run[e] = sums[tile][e][c];
    const int valid = r < op.rank ? overlap(column, kRun, op.features) : 0;
    Operand<uint32_t>(parts).store((span * op.rank + r) * op.features + column, valid,
                                   narrow<Float>(run));
  }
}

}  // namespace

void compute_w_tf32(const job::DropoutProduct& job, const Queue& queue) {
  with_product(job, [&](auto op) {
    using Op = decltype(op);
    const Bands grid(job, weight_parts_kernel<Op>, 1);
    const int64_t numel = job.rank * job.features;
    float* parts = queue.scratch<float>(grid.spans * numel);
    launch<Bands::kBlockThreads>(queue, weight_parts_kernel<Op>, grid.blocks(), op, grid, parts);
    finish_sums(job, {}, {parts, grid.spans}, queue);
  });
}

}  // namespace torchmask::cuda
