// Spreading values over the trues of their masks: scatter, decompress and unmask.
#include "../support/floats.cuh"
#include "../support/stage.cuh"
#include "../support/warp.cuh"

namespace torchmask::cuda {
namespace {

using Source = job::Merge::Source;

template <class T, class Map, int kSources>
struct Merge {
  int64_t outer, numel;
  int count;
  Source sources[kSources];
  Operand<T, Map> background;
  Constant constant;
  Operand<T> output;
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

// A warp writes one slice of the output. The masks are disjoint, so the values of all sources for
// that slice fit one buffer in shared memory, and all of their loads are in flight at once.
template <class T, class Map, int kSources, class Write>
__global__ __launch_bounds__(kThreads) void merge_kernel(
    const __grid_constant__ Merge<T, Map, kSources> op, const WarpGrid grid) {
  constexpr int N = kPerVector<T>, kVectors = kSlice<T> / (kWarp * N);
  __shared__ uint4 stages[kWarps][kSlice<T> / N + 2 * kSources];
  if (!grid.has_work()) return;
  const auto [o, slice] = grid.place();
  const int64_t first = slice * kSlice<T>;
  const auto present = [&](int s) { return s == 0 || s < op.count; };

  WarpBits<kSlice<T>> trues[kSources];
#pragma unroll
  for (int s = 0; s < kSources; ++s) {
    if (present(s)) trues[s].load(op.sources[s].mask, first);
  }

  T* stage = reinterpret_cast<T*>(stages[warp()]);
  int staged = 0;
  uint32_t covered = 0;
#pragma unroll
  for (int s = 0; s < kSources; ++s) {
    if (!present(s)) continue;
    const Source& source = op.sources[s];
    const T* values = static_cast<const T*>(source.values);
    trues[s].scan(first, source.size);
    covered |= trues[s].word;
    const int count = trues[s].count;
    if (count == 0) continue;
    int misalignment = 0;
    if (source.repeats) {
#pragma unroll 1
      for (int k = lane(); k < count; k += kWarp) stage[staged + k] = *values;
    } else {
      misalignment = stage_values(values, op.outer * source.size,
                                  o * source.size + trues[s].prefix_count, count, stage + staged);
    }
    trues[s].before += staged + misalignment;
    staged += (misalignment + count + N - 1) / N * N;
  }
  __pipeline_commit();

  // Several sources only ever fill a new tensor, which no other stream can be writing.
  const bool in_place = kSources == 1 && op.background.data == op.output.data;
  const int length = overlap(first, kSlice<T>, op.numel);
  const int64_t origin = o * op.numel + first;
  Vec<T> merged[kVectors];
#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    const int offset = (u * kWarp + lane()) * N;
    const uint32_t bits =
        from_lane(covered, trues[0].owner(first, offset)) >> (offset % 32) & low_bits(N);
    if (in_place && bits == 0) continue;
    if (!op.background.data) {
      merged[u] = Vec<T>::all(element_of<T>(op.constant));
    } else if (Write::kReadsBackground || bits != low_bits(N)) {
      merged[u] = op.background.load(origin + offset, greater(0, lesser(N, length - offset)));
    }
  }
  __pipeline_wait_prior(0);
  __syncwarp();  // Lanes read values that others staged.

#pragma unroll
  for (int u = 0; u < kVectors; ++u) {
    const int offset = (u * kWarp + lane()) * N;
    // For each element, the prefix count and mask bits of the source that covers it.
    uint32_t owners[N] = {};
#pragma unroll
    for (int s = 0; s < kSources; ++s) {
      if (!present(s)) continue;
      const VectorBits picks = trues[s].template at<N>(first, offset);
#pragma unroll
      for (int e = 0; e < N; ++e) {
        if (picks.bits >> e & 1) owners[e] = picks.prefix_count << 16 | picks.bits;
      }
    }
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (!owners[e]) continue;
      const T value = stage[(owners[e] >> 16) + __popc(owners[e] & low_bits(e))];
      merged[u].set(e, Write::apply(merged[u].get(e), value));
    }
    if (!in_place)
      op.output.store(origin + offset, greater(0, lesser(N, length - offset)), merged[u]);
  }
  if (!in_place) return;

  // Another stream may be writing the other elements, so only the trues are stored. The vectors
  // pass through the stage, so that lanes take adjacent elements and each sector is written only
  // once.
  __syncwarp();
#pragma unroll
  for (int u = 0; u < kVectors; ++u) merged[u].store_aligned(stage + (u * kWarp + lane()) * N);
  __syncwarp();
#pragma unroll 8
  for (int offset = 0; offset < kSlice<T>; offset += kWarp) {
    if (from_lane(covered, trues[0].owner(first, offset)) >> lane() & 1)
      op.output[origin + offset + lane()] = stage[offset + lane()];
  }
}

template <class T, class Map, int kSources, class Write = Replace>
void launch_merge(const job::Merge& job, const Queue& queue) {
  Merge<T, Map, kSources> op{job.outer,
                             job.sources[0].mask.numel,
                             job.count,
                             {},
                             Operand<T, Map>(job.background.view),
                             job.background.constant,
                             Operand<T>(job.output)};
  for (int s = 0; s < job.count; ++s) op.sources[s] = job.sources[s];
  const WarpGrid grid(op.outer, op.numel, kSlice<T>);
  launch(queue, merge_kernel<T, Map, kSources, Write>, grid.blocks(), op, grid);
}

}  // namespace

template <>
void run(const job::Merge& job, const Queue& queue) {
  if (job.adds) {
    return with_number(job.type, [&](auto type) {
      launch_merge<BitsOf<decltype(type)>, Flat, 1, Add<decltype(type)>>(job, queue);
    });
  }
  with_element(job.element_size, [&](auto element) {
    with_map(all_flat(job.background.view), [&](auto map) {
      using T = decltype(element);
      using Map = typename decltype(map)::type;
      job.count == 1 ? launch_merge<T, Map, 1>(job, queue)
                     : launch_merge<T, Map, job::Merge::kMaxSources>(job, queue);
    });
  });
}

}  // namespace torchmask::cuda
