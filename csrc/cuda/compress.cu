// Kernels that write one output for each true of a mask.
#include "warp.cuh"

namespace torchmask::cuda {
namespace {

// A warp lists the places of its tile's trues, then visits them in order of rank. So every lane
// has work however sparse the mask is, and outputs are written in whole lines.
template <class Visitor>
__global__ __launch_bounds__(kThreads) void visit_kernel(const __grid_constant__ Visitor visitor,
                                                         const PackedMask mask, const WarpGrid grid,
                                                         int64_t size) {
  constexpr int kBatch = tuning::kVisitElements;
  // Under a dense mask the lanes write 32 entries apart. The padding spreads them over the banks.
  const auto padded = [](unsigned k) { return k + k / 32 * 2; };
  __shared__ uint16_t lists[kWarps][kTile + kTile / 16];
  if (!grid.has_work()) return;
  const auto [o, tile] = grid.place();
  const int64_t first = tile * kTile;
  WarpBits<kTile> trues;
  trues.load(mask, first);
  trues.rank_up_to(first, size);

  uint16_t* list = lists[warp()];
  int next = trues.before;
  for (uint32_t word = trues.word; word; word &= word - 1) {
    list[padded(next++)] = lane() * 32 + __ffs(word) - 1;
  }
  __syncwarp();  // Lanes visit trues that others listed.

  const auto listed = [&](int k) { return static_cast<unsigned>(k) < trues.count; };
  for (int k = lane() - trues.rank % kWarp; k < trues.count; k += kBatch * kWarp) {
    decltype(visitor.fetch(0, 0)) fetched[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (listed(k + u * kWarp)) fetched[u] = visitor.fetch(o, first + list[padded(k + u * kWarp)]);
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (listed(k + u * kWarp)) visitor.emit(o, trues.rank + k + u * kWarp, fetched[u]);
    }
  }
}

template <class Visitor>
void visit(const Visitor& visitor, const PackedMask& mask, int64_t outer, int64_t size,
           const Queue& queue) {
  const WarpGrid grid(outer, mask.numel, kTile);
  launch(queue, visit_kernel<Visitor>, grid.blocks(), visitor, mask, grid, size);
}

template <class T, class Map>
struct Select {
  Operand<T, Map> input;
  T* output;
  int64_t numel, size;

  __device__ T fetch(int64_t o, int64_t position) const { return input[o * numel + position]; }
  __device__ void emit(int64_t o, int64_t rank, T value) const { output[o * size + rank] = value; }
};

struct FlatPosition {
  int64_t* output;

  __device__ int64_t fetch(int64_t, int64_t position) const { return position; }
  __device__ void emit(int64_t, int64_t rank, int64_t position) const { output[rank] = position; }
};

struct Coordinates {
  job::Positions job;

  __device__ int64_t fetch(int64_t, int64_t position) const { return position; }
  __device__ void emit(int64_t, int64_t rank, int64_t rest) const {
    int64_t* row = job.output + rank * job.row_stride;
#pragma unroll 1
    for (int d = job.dims - 1; d > 0; --d) {
      const Divider::Result split = job.shape[d].divide(rest);
      row[d * job.dim_stride] = split.remainder;
      rest = split.quotient;
    }
    *row = rest;
  }
};

// For a dense mask over contiguous input. A warp loads whole vectors, closes the gaps in shared
// memory, and stores whole vectors.
template <class T>
__global__ __launch_bounds__(kThreads) void compress_kernel(const Select<T, Flat> op,
                                                            const PackedMask mask,
                                                            const WarpGrid grid) {
  constexpr int N = kPerVector<T>, kVectors = kSlice<T> / (kWarp * N);
  __shared__ uint4 stages[kWarps][kSlice<T> / N + 1];
  if (!grid.has_work()) return;
  const auto [o, slice] = grid.place();
  const int64_t first = slice * kSlice<T>;
  WarpBits<kSlice<T>> trues;
  trues.load(mask, first);
  trues.rank_up_to(first, op.size);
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
  T* out = op.output + o * op.size + trues.rank;
  const int lead = lead_of(out), end = lead + trues.count;
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    T* next = stage + lead + picks[u].rank;
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (picks[u].bits >> e & 1) *next++ = loaded[u].get(e);
    }
  }
  __syncwarp();  // Lanes store elements that others staged.

  out -= lead;
  const int body = lesser(end, lead ? N : 0), tail = greater(body, end / N * N);
  for (int k = body + lane() * N; k < tail; k += kWarp * N) {
    Vec<T>::load_aligned(stage + k).store_aligned(out + k);
  }
  if (lead + lane() < body) out[lead + lane()] = stage[lead + lane()];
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
        if (job.size * tuning::kSparseRatio >= job.mask.numel) {
          const WarpGrid grid(job.outer, job.mask.numel, kSlice<T>);
          return launch(queue, compress_kernel<T>, grid.blocks(), op, job.mask, grid);
        }
      }
      visit(op, job.mask, job.outer, job.size, queue);
    });
  });
}

template <>
void run(const job::Positions& job, const Queue& queue) {
  if (job.dims == 1) return visit(FlatPosition{job.output}, job.mask, 1, job.size, queue);
  visit(Coordinates{job}, job.mask, 1, job.size, queue);
}

template <>
void run(const job::Pad& job, const Queue& queue) {
  const int64_t blocks = lesser<int64_t>(ceil_div(job.outer * job.size * job.inner, kThreads),
                                         queue.multiprocessors * tuning::kLoopingBlocks);
  with_element(job.element_size,
               [&](auto element) { launch(queue, pad_kernel<decltype(element)>, blocks, job); });
}

}  // namespace torchmask::cuda
