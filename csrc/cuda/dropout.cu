#include "floats.cuh"

namespace torchmask::cuda {
namespace {

constexpr int kBlock = KeepRule::kBlock;

template <class Map>
struct Draws {
  SeededRule rule;
  Map positions;
  int64_t first;

  explicit Draws(const job::Draws& draws)
      : rule(draws.rule), positions(draws.positions), first(draws.first) {}

  // For a vector of at most kBlock elements that starts at a multiple of its length.
  __device__ uint32_t keep_bits(const KeepRule& loaded, int64_t i, int valid) const {
    if constexpr (std::is_same_v<Map, Flat>) {
      return loaded.bits_from(first + i).bits;
    } else {
      return read_bits(positions, i, valid,
                       [&](int64_t at) { return loaded.bits_from(first + at); });
    }
  }
};

bool is_flat(const job::Draws& draws) {
  return draws.positions.is_flat() && draws.first % kBlock == 0;
}

template <class In, class Out, class Map>
struct Dropout {
  using F = typename Out::F;
  static constexpr int kWidth = lesser(kPerVector<BitsOf<In>>, kPerVector<BitsOf<Out>>);

  int64_t numel;
  Operand<BitsOf<In>, Map> input;
  Operand<BitsOf<Out>, Map> bias, residual, output;
  F scale, shift_kept, shift_dropped;

  explicit Dropout(const job::Dropout& job)
      : numel(job.numel),
        input(job.input),
        bias(job.bias),
        residual(job.residual),
        output(job.output),
        scale(job.scale),
        shift_kept(job.shift_kept),
        shift_dropped(job.shift_dropped) {}

  template <int N>
  struct Loaded {
    Vec<BitsOf<In>, N> input;
    Vec<BitsOf<Out>, N> residual;
  };

  template <int N>
  __device__ Loaded<N> load(int64_t i, int valid) const {
    return {input.template load<N>(i, valid),
            residual.template load<N>(i, residual.data ? valid : 0)};
  }

  template <int N>
  __device__ void finish(int64_t i, int valid, const Loaded<N>& loaded, uint32_t keep) const {
    F values[N];
#pragma unroll
    for (int e = 0; e < N; ++e) values[e] = In::widen(loaded.input.get(e));
    if (bias.data) add(bias.template load<N>(i, valid), values);
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const bool kept = keep >> e & 1;
      values[e] = values[e] * (kept ? scale : F{0}) + (kept ? shift_kept : shift_dropped);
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

// Each thread takes vectors of adjacent elements and one Philox call for each.
template <class In, class Out, class Map, class StreamMap>
__global__ __launch_bounds__(kThreads) void dropout_kernel(
    const __grid_constant__ Dropout<In, Out, Map> op,
    const __grid_constant__ Draws<StreamMap> draws) {
  constexpr int N = Dropout<In, Out, Map>::kWidth, kVectors = tuning::kDropoutVectors;
  decltype(op.template load<N>(0, 0)) loaded[kVectors];
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    const int64_t i = vector_start<kVectors, N>(u);
    loaded[u] = op.template load<N>(i, overlap(i, N, op.numel));
  }
  const KeepRule rule = draws.rule.load();
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    const int64_t i = vector_start<kVectors, N>(u);
    const int valid = overlap(i, N, op.numel);
    op.finish(i, valid, loaded[u], draws.keep_bits(rule, i, valid));
  }
}

// A tensor whose stream runs along an outer dim of its memory, as channels_last does. In memory it
// is [outer, length, inner], and the stream advances by one along `length`.
struct Transposed {
  int64_t length, inner, threads;
  Divider patches_across, patches_along;
};

// Each thread takes a patch of kBlock rows by N columns, so that a Philox call serves a column.
template <class Type, int N>
__global__ __launch_bounds__(kThreads) void transposed_dropout_kernel(
    const __grid_constant__ Dropout<Type, Type, Flat> op,
    const __grid_constant__ Draws<Layout> draws, const Transposed shape) {
  if (grid_thread() >= shape.threads) return;
  const auto across = shape.patches_across.divide(grid_thread());
  const auto along = shape.patches_along.divide(across.quotient);
  const int64_t row = along.remainder * kBlock;
  const int64_t corner = (along.quotient * shape.length + row) * shape.inner + across.remainder * N;
  const int rows = overlap(row, kBlock, shape.length);

  Vec<BitsOf<Type>, N> input[kBlock];
#pragma unroll
  for (int r = 0; r < kBlock; ++r) {
    input[r] = op.input.template load<N>(corner + r * shape.inner, r < rows ? N : 0);
  }

  const KeepRule rule = draws.rule.load();
  const Run run = draws.positions.run(corner);
  uint64_t columns = 0;  // Byte e holds column e.
#pragma unroll 1
  for (int e = 0; e < N; ++e) {
    const uint64_t bits = read_bits(Flat{}, draws.first + run.offset + e * run.stride, rows,
                                    [&](int64_t at) { return rule.bits_from(at); });
    columns |= bits << (8 * e);
  }

#pragma unroll
  for (int r = 0; r < kBlock; ++r) {
    const int64_t i = corner + r * shape.inner;
    const int valid = r < rows ? N : 0;
    const uint32_t keep = ((columns >> r & 0x0101010101010101) * 0x0102040810204080) >> 56;
    const auto residual = op.residual.template load<N>(i, op.residual.data ? valid : 0);
    op.template finish<N>(i, valid, {input[r], residual}, keep);
  }
}

template <class Type>
bool try_transposed(const job::Dropout& job, const Queue& queue) {
  const Layout& stream = job.draws.positions;
  if (stream.strides[0] <= 1) return false;
  int64_t inner = 1;
  for (int d = 0; d < stream.rank; inner *= stream.sizes[d++].value()) {
    if (stream.strides[d] != 1) continue;
    constexpr int kWide = kPerVector<BitsOf<Type>>;
    const int width = stream.sizes[0].value() % kWide == 0 ? kWide : 1;
    const int64_t length = stream.sizes[d].value(), along = ceil_div(length, kBlock);
    const Transposed shape{length, inner, job.numel / length / width * along,
                           Divider(inner / width), Divider(along)};
    launch(queue,
           width == 1 ? transposed_dropout_kernel<Type, 1> : transposed_dropout_kernel<Type, kWide>,
           ceil_div(shape.threads, kThreads), Dropout<Type, Type, Flat>(job),
           Draws<Layout>(job.draws), shape);
    return true;
  }
  return false;
}

template <class In, class Out, class Map, class StreamMap>
void launch_dropout(const job::Dropout& job, const Queue& queue) {
  const Dropout<In, Out, Map> op(job);
  launch(queue, dropout_kernel<In, Out, Map, StreamMap>,
         ceil_div(job.numel, kThreads * tuning::kDropoutVectors * op.kWidth), op,
         Draws<StreamMap>(job.draws));
}

__global__ __launch_bounds__(kThreads) void keep_mask_kernel(
    int64_t numel, const __grid_constant__ Draws<Layout> draws, const Operand<uint8_t> output) {
  const int64_t i = grid_thread() * kBlock;
  const int valid = overlap(i, kBlock, numel);
  const uint32_t keep = draws.keep_bits(draws.rule.load(), i, valid);
  Vec<uint8_t, kBlock> bytes;
#pragma unroll
  for (int e = 0; e < kBlock; ++e) bytes.set(e, keep >> e & 1);
  output.store(i, valid, bytes);
}

}  // namespace

template <>
void run(const job::Dropout& job, const Queue& queue) {
  with_real_pair(job.input_type, job.output_type, [&](auto in, auto out) {
    using In = decltype(in);
    using Out = decltype(out);
    if (all_flat(job.input, job.bias, job.residual, job.output)) {
      if (is_flat(job.draws)) return launch_dropout<In, Out, Flat, Flat>(job, queue);
      if constexpr (std::is_same_v<In, Out>) {
        if (!try_transposed<In>(job, queue)) launch_dropout<In, Out, Flat, Layout>(job, queue);
        return;
      }
    }
    launch_dropout<In, Out, Layout, Layout>(job, queue);
  });
}

template <>
void run(const job::KeepMask& job, const Queue& queue) {
  launch(queue, keep_mask_kernel, ceil_div(job.numel, kThreads * kBlock), job.numel,
         Draws<Layout>(job.draws), Operand<uint8_t>(job.output));
}

}  // namespace torchmask::cuda
