// Selecting the elements at the trues of a mask, and padding the result.
#include "../support/stage.cuh"
#include "visit.cuh"

namespace torchmask::cuda {
namespace {

template <class T, class Map>
struct Select {
  Operand<T, Map> input;
  T* selected;
  int64_t numel, size;

  __device__ Outputs<T> output(int64_t o, int64_t prefix_count) const {
    return {selected + o * size + prefix_count, 1};
  }
  __device__ auto from(int64_t o, int64_t first) const {
    return [this, origin = o * numel + first](int offset) { return input[origin + offset]; };
  }
};

// Stream compaction for a dense mask and a contiguous input. A warp loads whole vectors, compacts
// them in shared memory, and stores whole vectors.
template <class T>
__global__ __launch_bounds__(kThreads) void compress_kernel(const Select<T, Flat> op,
                                                            const PackedMask mask,
                                                            const WarpGrid grid) {
  constexpr int N = kPerVector<T>, kVectors = kSlice<T> / (kWarp * N);
  __shared__ uint4 stages[kWarps][kSlice<T> / N + 1];
  if (!grid.has_work()) return;
  const auto [o, slice] = grid.place();
  const int64_t first = slice * kSlice<T>;
  const WarpBits<kSlice<T>> trues(mask, first, op.size);
  if (trues.count == 0) return;

  const int length = overlap(first, kSlice<T>, op.numel);
  VectorBits picks[kVectors];
  Vec<T> loaded[kVectors];
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    const int offset = (u * kWarp + lane()) * N;
    picks[u] = trues.template at<N>(first, offset);
    const int valid = picks[u].bits ? lesser(N, length - offset) : 0;
    loaded[u] = op.input.load(o * op.numel + first + offset, valid);
  }

  T* stage = reinterpret_cast<T*>(stages[warp()]);
  T* out = op.output(o, trues.prefix_count).data;
  const int misalignment = misalignment_of(out), end = misalignment + trues.count;
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    T* next = stage + misalignment + picks[u].prefix_count;
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (picks[u].bits >> e & 1) *next++ = loaded[u].get(e);
    }
  }
  __syncwarp();  // Lanes store elements that others staged.

  out -= misalignment;
  const int body = lesser(end, misalignment ? N : 0), tail = greater(body, end / N * N);
  for (int k = body + lane() * N; k < tail; k += kWarp * N) {
    Vec<T>::load_aligned(stage + k).store_aligned(out + k);
  }
  if (misalignment + lane() < body) out[misalignment + lane()] = stage[misalignment + lane()];
  if (tail + lane() < end) out[tail + lane()] = stage[tail + lane()];
}

template <class T>
__global__ __launch_bounds__(kThreads) void pad_kernel(const job::Pad job) {
  const int64_t length = job.size * job.inner, used = *job.count * job.inner;
  const int64_t padding = length - used;
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t i = grid_thread(); i < job.outer * padding; i += step) {
    const int64_t o = job.outer == 1 ? 0 : i / padding;
    static_cast<T*>(job.output)[(o + 1) * used + i] = element_of<T>(job.constant);
  }
}

}  // namespace

template <>
void run(const job::Compress& job, const Queue& queue) {
  with_element(job.element_size, [&](auto element) {
    with_map(all_flat(job.input), [&](auto map) {
      using T = decltype(element);
      using Map = typename decltype(map)::type;
      const Select<T, Map> op{Operand<T, Map>(job.input), static_cast<T*>(job.output),
                              job.mask.numel, job.size};
      if constexpr (std::is_same_v<Map, Flat>) {
        if (!is_sparse(job.mask, job.size)) {
          const WarpGrid grid(job.outer, job.mask.numel, kSlice<T>);
          return launch(queue, compress_kernel<T>, grid.blocks(), op, job.mask, grid);
        }
      }
      visit(op, job.mask, job.outer, job.size, queue);
    });
  });
}

template <>
void run(const job::Pad& job, const Queue& queue) {
  const int64_t blocks = lesser<int64_t>(ceil_div(job.outer * job.size * job.inner, kThreads),
                                         multiprocessors() * tuning::kLoopingThreads / kThreads);
  with_element(job.element_size,
               [&](auto element) { launch(queue, pad_kernel<decltype(element)>, blocks, job); });
}

}  // namespace torchmask::cuda
