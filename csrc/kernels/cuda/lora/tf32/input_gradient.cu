// x_out = scale * drop(y w) + addend
#include "product.cuh"

namespace torchmask::cuda {
namespace {

// A warp keeps its band of w in registers for all of its tokens. A job either drops or may have an
// addend, and the code for each would slow the other.
template <class Op, bool kDrops>
__global__ __launch_bounds__(
    Bands::kBlockThreads,
    Op::resident_blocks(Bands::kBlockThreads)) void input_kernel(const Op op, const Bands grid) {
  using X = typename Op::XType;
  using W = typename Op::WType;
  constexpr int kRows = Op::kRankTiles * kRankTile / 4;  // Of w, in each lane.
  constexpr int kGroups = Bands::kStep / 8;
  const auto [span, band] = grid.bands.divide(grid_warp());
  if (span >= grid.spans) return;
  const int64_t left = band * Bands::kWidth;
  const int64_t end = lesser((span + 1) * grid.span, op.tokens);
  const KeepRule rule = op.rule.load();

  RunOf<W> w[kRows];
  op.w.template load<4>(0, left, w);

  // Columns 2q and 2q + 1 of the product are tokens q and q + 4, so each is a slab's row.
  const int token = lane_group() / 2 + lane_group() % 2 * 4;
#pragma unroll 1
  for (int64_t step = span * grid.span; step < end; step += Bands::kStep) {
    BitsOf<W> y[kGroups][kRows];
#pragma unroll
    for (int k = 0; k < kGroups * kRows; ++k) {
      y[k / kRows][k % kRows] =
          op.load_y(step, k / kRows * 8 + token, k % kRows * 4 + lane_in_group());
    }
    const PatchFlags<Bands::kWidth> keep(rule, op.features, step, left, kDrops);

#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      // Adding to -0 changes no number, so the compiler drops each first addition.
      float sums[kRun / 2][4];
#pragma unroll
      for (int i = 0; i < kRun * 2; ++i) sums[i / 4][i % 4] = Op::kWideW ? -0.0f : 0.0f;
#pragma unroll
      for (int k = 0; k < kRows; k += 2) {
        if (!op.has_rank(k * 4)) break;
        const float b[2] = {W::widen(y[g][k]), W::widen(y[g][k + 1])};
#pragma unroll
        for (int e = 0; e < kRun; e += 2) {
          const float a[4] = {W::widen(w[k].get(e)), W::widen(w[k].get(e + 1)),
                              W::widen(w[k + 1].get(e)), W::widen(w[k + 1].get(e + 1))};
          mma<Op::kWideW, Op::kWideW>(sums[e / 2], a, b);
        }
      }

#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int top = g * 8 + half * 4;
        const uint32_t bits = keep.at(top + lane_in_group(), lane_group());
        float x[kRun];
#pragma unroll
        for (int e = 0; e < kRun; ++e) {
          x[e] = sums[e / 2][e % 2 * 2 + half] * (bits >> e & 1 ? op.scale : 0.0f);
        }
        if (!kDrops && op.addend.exists()) {
          RunOf<X> addend[1];
          op.addend.template load<4>(step + top, left, addend);
#pragma unroll
          for (int e = 0; e < kRun; ++e) x[e] += X::widen(addend[0].get(e));
        }
        op.x_out.template store<4>(step + top, left, narrow<X>(x));
      }
    }
  }
}

}  // namespace

void compute_x_tf32(const job::DropoutProduct& job, const Queue& queue) {
  with_product(job, [&](auto op) {
    const auto kernel = job.rule.rule.keeps_all() ? input_kernel<decltype(op), false>
                                                  : input_kernel<decltype(op), true>;
    const Bands grid(job, kernel, 2);
    launch<Bands::kBlockThreads>(queue, kernel, grid.blocks(), op, grid);
  });
}

}  // namespace torchmask::cuda
