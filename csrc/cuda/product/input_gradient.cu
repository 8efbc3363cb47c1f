// x = dropout(y w)
#include "product.cuh"

namespace torchmask::cuda {
namespace {

// A warp keeps its band of w in registers for all of its tokens.
template <class Op>
__global__ __launch_bounds__(Bands::kBlockThreads) void input_kernel(const Op op,
                                                                     const Bands grid) {
  using X = typename Op::XType;
  using W = typename Op::WType;
  constexpr int kRows = Op::kRankTiles * kRankTile / 4;  // Of w, in each lane.
  const auto [span, band] = grid.bands.divide(grid_warp());
  if (span >= grid.spans) return;
  const int64_t f = band * Bands::kWidth + group() * kRun;
  const int64_t end = lesser((span + 1) * grid.span, op.tokens);
  const KeepRule rule = op.rule.load();

  decltype(op.load_w(0, 0)) w[kRows];
#pragma unroll
  for (int k = 0; k < kRows; ++k) w[k] = op.load_w(k * 4 + quad(), f);

#pragma unroll 1
  for (int64_t step = span * grid.span; step < end; step += 8) {
    BitsOf<W> y[kRows];
#pragma unroll
    for (int k = 0; k < kRows; ++k) y[k] = op.load_y(step + group(), k * 4 + quad());
    const int64_t t = step + quad() * 2;
    const uint32_t keep[2] = {op.keep_bits(rule, t, f), op.keep_bits(rule, t + 1, f)};

    float sums[kRun / 2][4] = {};
#pragma unroll
    for (int k = 0; k < kRows; k += 2) {
      if (!op.has_rank(k * 4)) break;
#pragma unroll
      for (int e = 0; e < kRun; e += 2) {
        const float a[4] = {W::widen(w[k].get(e)), W::widen(w[k].get(e + 1)),
                            W::widen(w[k + 1].get(e)), W::widen(w[k + 1].get(e + 1))};
        mma<Op::kWideW, Op::kWideW>(sums[e / 2], a, {W::widen(y[k]), W::widen(y[k + 1])});
      }
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float x[kRun];
#pragma unroll
      for (int e = 0; e < kRun; ++e) {
        x[e] = sums[e / 2][e % 2 * 2 + half] * (keep[half] >> e & 1 ? op.scale : 0.0f);
      }
      Operand<BitsOf<X>>(op.x).store((t + half) * op.features + f, op.valid(t + half, op.tokens, f),
                                     narrow<X>(x));
    }
  }
}

}  // namespace

void compute_x(const job::DropoutProduct& job, const Queue& queue) {
  with_product(job, [&](auto op) {
    const Bands grid(job, input_kernel<decltype(op)>, 2, queue);
    launch<Bands::kBlockThreads>(queue, input_kernel<decltype(op)>, grid.blocks(), op, grid);
  });
}

}  // namespace torchmask::cuda
