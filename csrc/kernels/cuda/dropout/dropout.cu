#include <cmath>

#include "../support/floats.cuh"
#include "../support/warp.cuh"
#include "transposed.cuh"

namespace torchmask::cuda {
namespace {

// A plain dropout has no bias, residual or shift. In 16 bits, the instructions for those would take
// longer than the memory does.
template <class In, class Out, class Map, bool kIsPlain = false>
struct Dropout {
  using F = typename Out::F;
  static constexpr bool kIsFlat = std::is_same_v<Map, Flat>;
  static constexpr int kWidth = lesser(kPerVector<BitsOf<In>>, kPerVector<BitsOf<Out>>);

  int64_t numel;
  Operand<BitsOf<In>, Map> input;
  Operand<BitsOf<Out>, Map> bias, residual, output;
  F scale, shift_kept, shift_dropped;
  bool aligned;

  explicit Dropout(const job::Dropout& job)
      : numel(job.numel),
        input(job.input),
        bias(job.bias),
        residual(job.residual),
        output(job.output),
        scale(job.scale),
        shift_kept(job.shift_kept),
        shift_dropped(job.shift_dropped),
        aligned(input.is_aligned() && bias.is_aligned() && residual.is_aligned() &&
                output.is_aligned()) {}

  template <int N>
  struct Loaded {
    Vec<BitsOf<In>, N> input;
    Vec<BitsOf<Out>, N> residual;
  };

  template <int N, class Valid>
  __device__ Loaded<N> load(int64_t i, Valid valid) const {
    Loaded<N> loaded{input.template load<N>(i, valid)};
    if (!kIsPlain && residual.data) loaded.residual = residual.template load<N>(i, valid);
    return loaded;
  }

  template <int N, class Valid, class Kept>
  __device__ void finish(int64_t i, Valid valid, const Loaded<N>& loaded, const Kept& kept) const {
    F values[N];
#pragma unroll
    for (int e = 0; e < N; ++e) values[e] = In::widen(loaded.input.get(e));
    if (!kIsPlain && bias.data) add(bias.template load<N>(i, valid), values);
#pragma unroll
    for (int e = 0; e < N; ++e) {
      values[e] *= kept(e) ? scale : F{0};
      if (!kIsPlain) values[e] += kept(e) ? shift_kept : shift_dropped;
    }
    if (!kIsPlain && residual.data) add(loaded.residual, values);
    output.store(i, valid, narrow<Out>(values));
  }

  template <int N>
  __device__ static void add(const Vec<BitsOf<Out>, N>& addend, F (&values)[N]) {
#pragma unroll
    for (int e = 0; e < N; ++e) values[e] += Out::widen(addend.get(e));
  }
};

// A thread starts its loads, and makes its share of the mask while they are in flight.
template <class Op, int N, int kVectors>
__global__ __launch_bounds__(kThreads, tuning::kDropoutThreads / kThreads) void dropout_kernel(
    const __grid_constant__ Op op, const __grid_constant__ job::Draws draws) {
  const bool whole =
      Op::kIsFlat && op.aligned && (grid_warp() + 1) * (kWarp * kVectors * N) <= op.numel;
  const auto for_each_vector = [&](const auto& body) {
    if (whole) {
#pragma unroll
      for (int u = 0; u < kVectors; ++u) body(u, vector_start<kVectors, N>(u), Whole{});
    } else {
#pragma unroll
      for (int u = 0; u < kVectors; ++u) {
        const int64_t i = vector_start<kVectors, N>(u);
        body(u, i, overlap(i, N, op.numel));
      }
    }
  };

  const KeepRule rule = draws.rule.load();
  typename Op::template Loaded<N> loaded[kVectors];
  for_each_vector([&](int u, int64_t i, auto valid) { loaded[u] = op.template load<N>(i, valid); });
  const VectorFlags<kVectors, N> flags(
      draws.positions, op.numel, [&](int64_t at, int n) { return rule.bits(draws.first + at, n); });
  for_each_vector([&](int u, int64_t i, auto valid) {
    op.finish(i, valid, loaded[u], [keep = flags[u]](int e) { return keep >> e & 1; });
  });
}

template <bool kByVectors = true, class Op>
void launch_dropout(const Op& op, const job::Draws& draws, const Queue& queue) {
  constexpr int N = kByVectors ? Op::kWidth : 1;
  constexpr int kVectors = kByVectors ? tuning::kDropoutVectors : tuning::kStridedElements;
  launch(queue, dropout_kernel<Op, N, kVectors>, ceil_div(op.numel, kThreads * kVectors * N), op,
         draws);
}

template <class Op>
void drop_flat(const job::Dropout& job, const Queue& queue) {
  const int dims = column_dims(job.draws.positions);
  if (dims == 0) return launch_dropout(Op(job), job.draws, queue);
  const Tiles tiles(job, dims);
  launch<tuning::kTileThreads>(queue, transposed_dropout_kernel<Op>, tiles.count(), Op(job), tiles);
}

}  // namespace

template <>
void run(const job::Dropout& job, const Queue& queue) {
  const bool flat = all_flat(job.input, job.bias, job.residual, job.output);
  const auto is_no_shift = [](double shift) { return shift == 0 && std::signbit(shift); };
  const bool plain = !job.bias.data && !job.residual.data && is_no_shift(job.shift_kept) &&
                     is_no_shift(job.shift_dropped);
  with_real_pair(job.input_type, job.output_type, [&](auto in, auto out) {
    using In = decltype(in);
    using Out = decltype(out);
    if constexpr (std::is_same_v<In, Out> && sizeof(BitsOf<In>) <= 4) {
      if (flat && plain) return drop_flat<Dropout<In, Out, Flat, /*kIsPlain=*/true>>(job, queue);
    }
    if (flat) return drop_flat<Dropout<In, Out, Flat>>(job, queue);
    const Dropout<In, Out, Layout> op(job);
    const bool by_vectors =
        suit_vectors(op.kWidth, job.output, {&job.input, &job.bias, &job.residual});
    by_vectors ? launch_dropout(op, job.draws, queue) : launch_dropout<false>(op, job.draws, queue);
  });
}

}  // namespace torchmask::cuda
