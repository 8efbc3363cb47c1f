#include "../support/warp.cuh"

namespace torchmask::cuda {
namespace {

template <class T, int N>
constexpr int kFillVectors =
    N < kPerVector<T> ? tuning::kStridedElements : lesser(tuning::kFillVectors, 32 / N);

// The two kinds of mask. Each gives the bits of a thread's vectors.
struct ByteMask {
  Operand<uint8_t> bytes;

  template <int N, int kVectors>
  __device__ void read(int64_t numel, uint32_t (&bits)[kVectors]) const {
    Vec<uint8_t, N> loaded[kVectors];
#pragma unroll
    for (int u = 0; u < kVectors; ++u) {
      const int64_t i = vector_start<kVectors, N>(u);
      loaded[u] = bytes.load<N>(i, overlap(i, N, numel));
    }
#pragma unroll
    for (int u = 0; u < kVectors; ++u) bits[u] = truth_bits(loaded[u], ~uint64_t{0});
  }
};

struct BitMask {
  StoredBits stored;
  Layout layout;

  template <int N, int kVectors>
  __device__ void read(int64_t numel, uint32_t (&bits)[kVectors]) const {
    const VectorFlags<kVectors, N> flags(layout, numel, stored);
#pragma unroll
    for (int u = 0; u < kVectors; ++u) bits[u] = flags[u];
  }
};

template <class T, class Map>
struct Fill {
  int64_t numel;
  uint32_t flip;
  const T* value;
  Constant constant;
  Operand<T, Map> input, output;
};

// A vector that is filled whole is not read.
template <class T, class Map, class Mask, int N>
__global__ __launch_bounds__(kThreads) void fill_kernel(const __grid_constant__ Fill<T, Map> op,
                                                        const __grid_constant__ Mask mask) {
  constexpr int kVectors = kFillVectors<T, N>;
  uint32_t bits[kVectors];
  mask.template read<N>(op.numel, bits);
  const T value = op.value ? *op.value : element_of<T>(op.constant);

  int valid[kVectors];
  Vec<T, N> vectors[kVectors];
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    valid[u] = overlap(vector_start<kVectors, N>(u), N, op.numel);
    bits[u] = (bits[u] ^ op.flip) & low_bits(N);
    vectors[u] = op.input.template load<N>(vector_start<kVectors, N>(u),
                                           bits[u] == low_bits(N) ? 0 : valid[u]);
  }
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (bits[u] >> e & 1) vectors[u].set(e, value);
    }
    op.output.store(vector_start<kVectors, N>(u), valid[u], vectors[u]);
  }
}

// Stores only to the trues, since another stream may be writing the rest. Where a warp's vectors
// are partly true, its lanes take adjacent elements, so that each sector is still written only
// once.
template <class T, class Map, class Mask, int N>
__global__ __launch_bounds__(kThreads) void fill_in_place_kernel(
    const __grid_constant__ Fill<T, Map> op, const __grid_constant__ Mask mask) {
  constexpr int kVectors = kFillVectors<T, N>;
  uint32_t bits[kVectors];
  mask.template read<N>(op.numel, bits);
  const T value = op.value ? *op.value : element_of<T>(op.constant);
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    const int64_t start = vector_start<kVectors, N>(u);
    const uint32_t own = bits[u] & low_bits(overlap(start, N, op.numel));
    if (N == 1 || __all_sync(kAllLanes, own == 0 || own == low_bits(N))) {
      op.output.store(start, own ? N : 0, Vec<T, N>::all(value));
      continue;
    }
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const int k = e * kWarp + lane();
      if (from_lane(own, k / N) >> k % N & 1) op.output[start - lane() * N + k] = value;
    }
  }
}

template <class T, class Map, int N = kPerVector<T>>
void launch_fill(const job::Fill& job, const Queue& queue) {
  const Fill<T, Map> op{job.numel,    job.invert ? ~0u : 0u,      static_cast<const T*>(job.value),
                        job.constant, Operand<T, Map>(job.input), Operand<T, Map>(job.output)};
  const int64_t blocks = ceil_div(job.numel, kThreads * kFillVectors<T, N> * N);
  const auto launch_with = [&](const auto& mask) {
    using Mask = std::decay_t<decltype(mask)>;
    launch(queue,
           job.input.data == job.output.data ? fill_in_place_kernel<T, Map, Mask, N>
                                             : fill_kernel<T, Map, Mask, N>,
           blocks, op, mask);
  };
  job.mask.element_size == MaskView::kBits
      ? launch_with(BitMask{{static_cast<const uint64_t*>(job.mask.data)}, job.mask.layout})
      : launch_with(ByteMask{Operand<uint8_t>(job.mask)});
}

}  // namespace

template <>
void run(const job::Fill& job, const Queue& queue) {
  with_element(job.element_size, [&](auto element) {
    using T = decltype(element);
    if (all_flat(job.input, job.output)) return launch_fill<T, Flat>(job, queue);
    suit_vectors(kPerVector<T>, job.output, {&job.input}) ? launch_fill<T, Layout>(job, queue)
                                                          : launch_fill<T, Layout, 1>(job, queue);
  });
}

}  // namespace torchmask::cuda
