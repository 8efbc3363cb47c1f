#include "../support/floats.cuh"
#include "../support/warp.cuh"
#include "transposed_flags.cuh"

namespace torchmask::cuda {
namespace {

template <int kVectors, int N>
__device__ VectorFlags<kVectors, N> keep_flags(const job::Draws& draws, const KeepRule& rule,
                                               int64_t numel) {
  return {draws.positions, numel,
          [&](int64_t at, int n) { return rule.bits(draws.first + at, n); }};
}

template <int kVectors, int N>
__device__ TransposedFlags<kVectors, N> keep_flags(const TransposedDraws& draws,
                                                   const KeepRule& rule, int64_t) {
  return {draws, rule};
}

template <class In, class Out, class Map>
struct Dropout {
  using F = typename Out::F;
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
    if (residual.data) loaded.residual = residual.template load<N>(i, valid);
    return loaded;
  }

  template <int N, class Valid, class Kept>
  __device__ void finish(int64_t i, Valid valid, const Loaded<N>& loaded, const Kept& kept) const {
    F values[N];
#pragma unroll
    for (int e = 0; e < N; ++e) values[e] = In::widen(loaded.input.get(e));
    if (bias.data) add(bias.template load<N>(i, valid), values);
#pragma unroll
    for (int e = 0; e < N; ++e) {
      values[e] = values[e] * (kept(e) ? scale : F{0}) + (kept(e) ? shift_kept : shift_dropped);
    }
    if (residual.data) add(loaded.residual, values);
    output.store(i, valid, narrow<Out>(values));
  }

  template <int N>
  __device__ static void add(const Vec<BitsOf<Out>, N>& addend, F (&values)[N]) {
#pragma unroll
    for (int e = 0; e < N; ++e) values[e] += Out::widen(addend.get(e));
  }
};

// A thread starts its loads, and makes its share of the mask while they are in flight.
template <class In, class Out, class Map, class Draws, int N, int kVectors>
__global__ __launch_bounds__(kThreads, tuning::kDropoutThreads / kThreads) void dropout_kernel(
    const __grid_constant__ Dropout<In, Out, Map> op, const __grid_constant__ Draws draws) {
  using Op = Dropout<In, Out, Map>;
  const bool whole = std::is_same_v<Map, Flat> && op.aligned &&
                     (grid_warp() + 1) * (kWarp * kVectors * N) <= op.numel;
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
  const auto flags = keep_flags<kVectors, N>(draws, rule, op.numel);
  for_each_vector([&](int u, int64_t i, auto valid) {
    op.finish(i, valid, loaded[u], [keep = flags[u]](int e) { return keep >> e & 1; });
  });
}

template <bool kByVectors = true, class In, class Out, class Map, class Draws>
void launch_dropout(const Dropout<In, Out, Map>& op, const Draws& draws, const Queue& queue) {
  constexpr int N = kByVectors ? Dropout<In, Out, Map>::kWidth : 1;
  constexpr int kVectors = kByVectors ? tuning::kDropoutVectors : tuning::kStridedElements;
  launch(queue, dropout_kernel<In, Out, Map, Draws, N, kVectors>,
         ceil_div(op.numel, kThreads * kVectors * N), op, draws);
}

// A tensor as in TransposedDraws, whose rows are long or made of aligned vectors. In memory it is
// [outer, length, inner], and consecutive random numbers go along `length`.
struct Transposed {
  int64_t length, inner, threads;
  int patch_rows;
  Divider patches_across, patches_along;
};

// Each thread takes a patch that is N columns wide. It generates one word of keep bits for each
// column, then goes down the rows.
template <class Type, int N>
__global__
__launch_bounds__(kThreads, tuning::kDropoutThreads / kThreads) void transposed_dropout_kernel(
    const __grid_constant__ Dropout<Type, Type, Flat> op, const __grid_constant__ job::Draws draws,
    const Transposed shape) {
  constexpr int kBatch = N == 1 ? tuning::kTransposedElements : tuning::kTransposedVectors;
  if (grid_thread() >= shape.threads) return;
  const auto across = shape.patches_across.divide(grid_thread());
  const auto along = shape.patches_along.divide(across.quotient);
  const int64_t row = along.remainder * shape.patch_rows;
  int64_t i = (along.quotient * shape.length + row) * shape.inner + across.remainder * N;
  int rows = overlap(row, shape.patch_rows, shape.length);

  decltype(op.template load<N>(0, Whole{})) loaded[kBatch];
  const auto load_batch = [&] {
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (u < rows) loaded[u] = op.template load<N>(i + u * shape.inner, Whole{});
    }
  };
  load_batch();

  const KeepRule rule = draws.rule.load();
  const Run run = draws.positions.run(i);
  uint32_t columns[N] = {};
#pragma unroll 1
  for (int k = 0; k < N; ++k) {  // Shifting the columns along keeps them in registers.
#pragma unroll
    for (int e = 1; e < N; ++e) columns[e - 1] = columns[e];
    columns[N - 1] = rule.bits(draws.first + run.offset + k * run.stride, rows);
  }

#pragma unroll 1
  while (rows > 0) {
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (u >= rows) break;
      op.finish(i + u * shape.inner, Whole{}, loaded[u],
                [&](int e) { return columns[e] >> u & 1; });
    }
#pragma unroll
    for (int e = 0; e < N; ++e) columns[e] >>= kBatch;
    i += kBatch * shape.inner;
    rows -= kBatch;
    load_batch();
  }
}

template <class Type>
bool try_transposed(const job::Dropout& job, const Queue& queue) {
  const Layout& stream = job.draws.positions;
  if (stream.strides[0] <= 1) return false;
  const Dropout<Type, Type, Flat> op(job);
  int64_t inner = 1;
  for (int d = 0; d < stream.ndim; inner *= stream.sizes[d++].value()) {
    if (stream.strides[d] != 1) continue;
    constexpr int kWide = kPerVector<BitsOf<Type>>;
    const int width = op.aligned && stream.sizes[0].value() % kWide == 0 ? kWide : 1;
    if (inner <= (width == 1 ? tuning::kStagedColumns : tuning::kStagedVectors * width - 1)) {
      launch_dropout(
          op, TransposedDraws{job.draws, stream.outer_dims(d), job.numel / inner, Divider(inner)},
          queue);
      return true;
    }
    const int64_t length = stream.sizes[d].value();
    const int rows = length % KeepRule::kBlock == 0 ? KeepRule::kBlock : tuning::kOddPatchRows;
    const int64_t along = ceil_div(length, rows);
    const Transposed shape{
        length,        inner, job.numel / length / width * along, rows, Divider(inner / width),
        Divider(along)};
    launch(queue,
           width == 1 ? transposed_dropout_kernel<Type, 1> : transposed_dropout_kernel<Type, kWide>,
           ceil_div(shape.threads, kThreads), op, job.draws, shape);
    return true;
  }
  return false;
}

}  // namespace

template <>
void run(const job::Dropout& job, const Queue& queue) {
  const bool flat = all_flat(job.input, job.bias, job.residual, job.output);
  with_real_pair(job.input_type, job.output_type, [&](auto in, auto out) {
    using In = decltype(in);
    using Out = decltype(out);
    if constexpr (std::is_same_v<In, Out>) {
      if (flat && try_transposed<In>(job, queue)) return;
    }
    if (flat) return launch_dropout(Dropout<In, Out, Flat>(job), job.draws, queue);
    const Dropout<In, Out, Layout> op(job);
    const bool by_vectors =
        suit_vectors(op.kWidth, job.output, {&job.input, &job.bias, &job.residual});
    by_vectors ? launch_dropout(op, job.draws, queue) : launch_dropout<false>(op, job.draws, queue);
  });
}

}  // namespace torchmask::cuda
