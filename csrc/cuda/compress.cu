// Kernels that write one output for each true of a mask.
#include "warp.cuh"

namespace torchmask::cuda {
namespace {

// A warp lists the places of the trues in kTiles tiles, then visits them in order of rank. So every
// lane has work however sparse the mask is, and outputs are written in whole lines.
template <class Visitor, int kTiles>
__global__ __launch_bounds__(kThreads) void visit_kernel(const __grid_constant__ Visitor visitor,
                                                         const PackedMask mask, const WarpGrid grid,
                                                         int64_t size) {
  constexpr int kBatch = tuning::kVisitElements, kListed = kTile;
  // Under a dense mask the lanes write 32 entries apart. The padding spreads them over the banks.
  const auto padded = [](unsigned k) { return k + k / 32 * 2; };
  __shared__ uint16_t lists[kWarps][kListed + kListed / 16];
  if (!grid.has_work()) return;
  const auto [o, span] = grid.place();
  const int64_t first = span * kTiles * kTile, word = first / 32 + lane() * kTiles;
  auto bits = Operand<uint32_t>(mask.words())
                  .load<kTiles>(word, word < mask.tiles() * (kTile / 32) ? kTiles : 0);
  const int64_t rank = mask.count_before_tile(span * kTiles);
  int own = 0;
#pragma unroll
  for (int w = 0; w < kTiles; ++w) own += __popc(bits.words[w]);
  const int through = warp_inclusive_sum(own);
  const int count = overlap(rank, from_lane(through, kWarp - 1), size);

  uint16_t* list = lists[warp()];
  const auto value_at = visitor.from(o, first);
  int next = through - own;
  for (int done = 0; done < count; done += kListed, next -= kListed) {
    const int listed = lesser(kListed, count - done);
#pragma unroll
    for (int w = 0; w < kTiles; ++w) {
      for (uint32_t& rest = bits.words[w]; rest && next < listed; rest &= rest - 1) {
        list[padded(next++)] = (lane() * kTiles + w) * 32 + __ffs(rest) - 1;
      }
    }
    __syncwarp();  // Lanes visit trues that others listed.

    const auto out = visitor.output(o, rank + done);
    const auto exists = [&](int k) { return static_cast<unsigned>(k) < listed; };
    const int lead = reinterpret_cast<uintptr_t>(out.data) / sizeof(*out.data) % kWarp;
#pragma unroll 1
    for (int k = lane() - (kTiles == 1 ? lead : 0); k < listed; k += kBatch * kWarp) {
      decltype(value_at(0)) values[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (exists(k + u * kWarp)) values[u] = value_at(list[padded(k + u * kWarp)]);
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (exists(k + u * kWarp)) out.data[(k + u * kWarp) * out.step] = values[u];
      }
    }
    if (kTiles == 1) break;
    __syncwarp();  // The next round overwrites the list.
  }
}

bool is_sparse(const PackedMask& mask, int64_t size) {
  return size * tuning::kSparseRatio < mask.numel;
}

template <class Visitor>
void visit(const Visitor& visitor, const PackedMask& mask, int64_t outer, int64_t size,
           const Queue& queue) {
  const int tiles = is_sparse(mask, size) ? tuning::kSparseTiles : 1;
  const WarpGrid grid(outer, mask.numel, tiles * kTile);
  launch(queue, tiles == 1 ? visit_kernel<Visitor, 1> : visit_kernel<Visitor, tuning::kSparseTiles>,
         grid.blocks(), visitor, mask, grid, size);
}

// A visitor says where the outputs of row `o` go, from a given rank on. `from` gives a function
// from a true's offset after position `first` to its output.
template <class T>
struct Outputs {
  T* data;
  int step;
};

template <class T, class Map>
struct Select {
  Operand<T, Map> input;
  T* selected;
  int64_t numel, size;

  __device__ Outputs<T> output(int64_t o, int64_t rank) const {
    return {selected + o * size + rank, 1};
  }
  __device__ auto from(int64_t o, int64_t first) const {
    return [this, origin = o * numel + first](int offset) { return input[origin + offset]; };
  }
};

struct FlatPosition {
  int64_t* positions;

  __device__ Outputs<int64_t> output(int64_t, int64_t rank) const { return {positions + rank, 1}; }
  __device__ auto from(int64_t, int64_t first) const {
    return [first](int offset) { return first + offset; };
  }
};

// Each dim is a row of the grid, so a warp writes to one column and can align itself to it.
template <class Position>
struct Coordinates {
  int64_t* coordinates;
  int64_t row_stride, dim_stride;
  Divider volumes[job::Positions::kMaxDims + 1];  // Of the dims from each one on.

  explicit Coordinates(const job::Positions& job)
      : coordinates(job.output), row_stride(job.row_stride), dim_stride(job.dim_stride) {
    volumes[job.dims] = Divider(1);
    for (int d = job.dims - 1; d >= 0; --d) {
      volumes[d] = Divider(volumes[d + 1].value() * job.shape[d].value());
    }
  }

  __device__ Outputs<int64_t> output(int64_t d, int64_t rank) const {
    return {coordinates + d * dim_stride + rank * row_stride, static_cast<int>(row_stride)};
  }
  __device__ auto from(int64_t d, int64_t first) const {
    return [first, outer = volumes[d], inner = volumes[d + 1]](int offset) {
      return inner.divide(outer.divide(Position(first + offset)).remainder).quotient;
    };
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
  T* out = op.output(o, trues.rank).data;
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
void run(const job::Positions& job, const Queue& queue) {
  const auto write = [&](const auto& visitor) {
    visit(visitor, job.mask, job.dims, job.size, queue);
  };
  if (job.dims == 1) return write(FlatPosition{job.output});
  job.mask.numel <= INT32_MAX ? write(Coordinates<uint32_t>(job))
                              : write(Coordinates<int64_t>(job));
}

template <>
void run(const job::Pad& job, const Queue& queue) {
  const int64_t blocks = lesser<int64_t>(ceil_div(job.outer * job.size * job.inner, kThreads),
                                         queue.multiprocessors * tuning::kLoopingBlocks);
  with_element(job.element_size,
               [&](auto element) { launch(queue, pad_kernel<decltype(element)>, blocks, job); });
}

}  // namespace torchmask::cuda
