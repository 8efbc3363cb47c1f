// Spreading values over the trues of their masks: scatter, decompress and unmask.
#include <algorithm>

#include "../support/floats.cuh"
#include "../support/stage.cuh"
#include "../support/warp.cuh"

namespace torchmask::cuda {
namespace {

using Source = job::Merge::Source;
constexpr int kSources = job::Merge::kMaxSources;

template <class T, class Map>
struct Merge {
  int64_t outer, numel;
  int count;
  Source sources[kSources];
  Operand<T, Map> background;
  Constant constant;
  Operand<T> output;

  explicit Merge(const job::Merge& job)
      : outer(job.outer),
        numel(job.sources[0].mask.numel),
        count(job.count),
        background(job.background.view),
        constant(job.background.constant),
        output(job.output) {
    std::copy_n(job.sources, count, sources);
  }

  __device__ Vec<T> load_background(int64_t i, int valid) const {
    return background.data ? background.load(i, valid) : Vec<T>::all(element_of<T>(constant));
  }
};

// What a position gets, from its background and its value.
struct Replace {
  static constexpr bool kReadsBackground = false;

  template <class T>
  __device__ static T apply(T, T value) {
    return value;
  }
};

template <class Type>
struct Add {
  static constexpr bool kReadsBackground = true;

  __device__ static BitsOf<Type> apply(BitsOf<Type> background, BitsOf<Type> value) {
    const typename Type::F sum[1] = {plus(Type::widen(background), Type::widen(value))};
    return narrow<Type>(sum).get(0);
  }
};

// For one source. A warp writes one slice of the output, whose values are consecutive, and so pass
// through shared memory in whole vectors.
template <class T, class Map, class Write>
__global__ __launch_bounds__(kThreads) void merge_kernel(const __grid_constant__ Merge<T, Map> op,
                                                         const WarpGrid grid) {
  constexpr int N = kPerVector<T>, kVectors = kSlice<T> / (kWarp * N);
  __shared__ uint4 stages[kWarps][kSlice<T> / N + 1];
  if (!grid.has_work()) return;
  const auto [o, slice] = grid.place();
  const int64_t first = slice * kSlice<T>, origin = o * op.numel + first;
  const Source& source = op.sources[0];
  WarpBits<kSlice<T>> trues(source.mask, first, source.size);

  T* stage = reinterpret_cast<T*>(stages[warp()]);
  const T* values = static_cast<const T*>(source.values);
  if (source.repeats) {
#pragma unroll 1
    for (int k = lane(); k < trues.count; k += kWarp) stage[k] = *values;
  } else if (trues.count > 0) {
    trues.before += stage_values(values, op.outer * source.size,
                                 o * source.size + trues.prefix_count, trues.count, stage);
  }
  __pipeline_commit();

  const bool in_place = op.background.data == op.output.data;
  const int length = overlap(first, kSlice<T>, op.numel);
  VectorBits picks[kVectors];
  Vec<T> merged[kVectors];
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    const int offset = (u * kWarp + lane()) * N;
    picks[u] = trues.template at<N>(first, offset);
    const bool is_read =
        (picks[u].bits || !in_place) && (Write::kReadsBackground || picks[u].bits != low_bits(N));
    merged[u] =
        op.load_background(origin + offset, is_read ? greater(0, lesser(N, length - offset)) : 0);
  }
  __pipeline_wait_prior(0);
  __syncwarp();  // Lanes read values that others staged.
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    const int offset = (u * kWarp + lane()) * N;
    const T* next = stage + picks[u].prefix_count;
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (picks[u].bits >> e & 1) merged[u].set(e, Write::apply(merged[u].get(e), *next++));
    }
    if (!in_place)
      op.output.store(origin + offset, greater(0, lesser(N, length - offset)), merged[u]);
  }
  if (!in_place) return;

  // Another stream may be writing the other elements, so only the trues are stored. The vectors
  // pass through the stage, so that lanes take adjacent elements and each sector is written once.
  __syncwarp();
#pragma unroll
  for (int u = 0; u < kVectors; ++u) merged[u].store_aligned(stage + (u * kWarp + lane()) * N);
  __syncwarp();
#pragma unroll 8
  for (int offset = 0; offset < kSlice<T>; offset += kWarp) {
    if (from_lane(trues.word, trues.owner(first, offset)) >> lane() & 1)
      op.output[origin + offset + lane()] = stage[offset + lane()];
  }
}

// For several sources. A warp writes one tile. The masks are disjoint, so each element has one
// source, and plane p holds bit p of that source's number. Values are read through the cache.
template <class T, class Map>
__global__ __launch_bounds__(kThreads) void unmask_kernel(const __grid_constant__ Merge<T, Map> op,
                                                          const WarpGrid grid) {
  constexpr int N = kPerVector<T>, kBatch = greater(1, tuning::kUnmaskElements / N);
  struct alignas(16) Values {  // Those of one source, from the first that this tile takes.
    const T* data;
    int count, step;
  };
  __shared__ Values values[kWarps][kSources];
  __shared__ uint2 words[kWarps][kSources][kWarp + 2];  // Each with its prefix count.
  if (!grid.has_work()) return;
  const auto [o, tile] = grid.place();
  uint32_t own[kSources], covered = 0, planes[3] = {};
#pragma unroll
  for (int s = 0; s < kSources; ++s)
    own[s] =
        s < op.count
            ? reinterpret_cast<const uint32_t*>(op.sources[s].mask.words())[tile * kWarp + lane()]
            : 0;
  if (lane() < op.count) {
    const auto& [mask, data, size, repeats] = op.sources[lane()];
    const int64_t before = mask.count_before_tile(tile);
    values[warp()][lane()] = {static_cast<const T*>(data) + (repeats ? 0 : o * size + before),
                              overlap(before, kTile, size), !repeats};
  }
#pragma unroll
  for (int s = 0; s < kSources && s < op.count; ++s) {
    words[warp()][s][lane()] = {own[s],
                                uint32_t(warp_inclusive_sum(__popc(own[s])) - __popc(own[s]))};
    covered |= own[s];
#pragma unroll
    for (int p = 0; p < 3; ++p) planes[p] |= s >> p & 1 ? own[s] : 0;
  }
  __syncwarp();  // Lanes read the words of others.

  const int length = overlap(tile * kTile, kTile, op.numel);
  const int64_t origin = o * op.numel + tile * kTile;
#pragma unroll 1
  for (int first = 0; first < length; first += kBatch * kWarp * N) {
    T elements[kBatch][N];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int offset = first + (u * kWarp + lane()) * N, shift = offset % 32;
      const auto bits = [&](uint32_t word) { return from_lane(word, offset / 32) >> shift; };
      const uint32_t any = bits(covered), ones = bits(planes[0]), twos = bits(planes[1]),
                     fours = bits(planes[2]);
      const Vec<T> background = op.load_background(
          origin + offset, ~any & low_bits(N) ? greater(0, lesser(N, length - offset)) : 0);
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const int s = (ones >> e & 1) | (twos >> e & 1) << 1 | (fours >> e & 1) << 2;
        const auto [word, before] = words[warp()][s][offset / 32];
        const int k = before + __popc(word & ((1u << (shift + e)) - 1));
        const Values from = values[warp()][s];
        elements[u][e] =
            any >> e & 1 && k < from.count ? from.data[k * from.step] : background.get(e);
      }
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int offset = first + (u * kWarp + lane()) * N;
      Vec<T> merged;
#pragma unroll
      for (int e = 0; e < N; ++e) merged.set(e, elements[u][e]);
      op.output.store(origin + offset, greater(0, lesser(N, length - offset)), merged);
    }
  }
}

template <class T, class Map, class Write = Replace>
void launch_merge(const job::Merge& job, const Queue& queue) {
  const Merge<T, Map> op(job);
  const WarpGrid grid(op.outer, op.numel, job.count == 1 ? kSlice<T> : kTile);
  launch(queue, job.count == 1 ? merge_kernel<T, Map, Write> : unmask_kernel<T, Map>, grid.blocks(),
         op, grid);
}

}  // namespace

template <>
void run(const job::Merge& job, const Queue& queue) {
  if (job.adds) {
    return with_number(job.type, [&](auto type) {
      launch_merge<BitsOf<decltype(type)>, Flat, Add<decltype(type)>>(job, queue);
    });
  }
  with_element(job.element_size, [&](auto element) {
    with_map(all_flat(job.background.view), [&](auto map) {
      launch_merge<decltype(element), typename decltype(map)::type>(job, queue);
    });
  });
}

}  // namespace torchmask::cuda
