// How a warp reads bits, from a packed mask or from the random stream, and counts them.
#pragma once

#include "vector.cuh"

namespace torchmask::cuda {

constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kTile = PackedMask::kTile;

template <class T>
__device__ T from_lane(T value, int source) {
  return __shfl_sync(kAllLanes, value, source);
}

__device__ inline int warp_inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += below;
  }
  return value;
}

// One flag for each element of the vectors that vector_start assigns. Each lane reads one word of
// consecutive bits, so it evaluates the layout only once. The lanes then exchange the bits by
// shuffles.
template <int kVectors, int N>
class VectorFlags {
 public:
  template <class Source>
  __device__ VectorFlags(const Layout& layout, int64_t numel, const Source& source) {
    static_assert(kVectors * N <= 32 && kWarp % kVectors == 0);
    const int64_t i = grid_thread() * (kVectors * N);
    word_ = read_bits(layout, i, overlap(i, kVectors * N, numel), source);
  }

  // The flags of the u-th vector. Higher bits are arbitrary. The whole warp must call this.
  __device__ uint32_t operator[](int u) const {
    return from_lane(word_, (u * kWarp + lane()) / kVectors) >> lane() % kVectors * N;
  }

 private:
  uint32_t word_;
};

// The elements of type T that a warp moves at once: a tile, or an even part of one.
template <class T>
constexpr int kSlice = lesser<int>(kTile, tuning::kSliceBytes / sizeof(T));

// Which row of [outer, numel] a warp works on, and where in it.
struct WarpGrid {
  int64_t warps;
  Divider per_row;

  WarpGrid(int64_t outer, int64_t numel, int span)
      : warps(outer * ceil_div(numel, span)), per_row(ceil_div(numel, span)) {}

  int64_t blocks() const { return ceil_div(warps, kWarps); }
  __device__ bool has_work() const { return grid_warp() < warps; }
  __device__ auto place() const { return per_row.divide(grid_warp()); }
};

// The mask bits of one vector.
struct VectorBits {
  uint32_t bits;
  int prefix_count;  // True elements of the slice before this vector.
};

// A tile of a packed mask, 32 bits to a lane, with prefix counts over the slice of kSpan elements
// from `first`. Only the mask's first `limit` true elements stay true.
template <int kSpan>
struct WarpBits {
  uint32_t word;
  int before;            // True elements of the slice in the lanes below.
  int count;             // True elements in the slice.
  int64_t prefix_count;  // True elements before the slice.

  __device__ WarpBits(const PackedMask& mask, int64_t first, int64_t limit) {
    const int64_t tile = static_cast<uint64_t>(first) / kTile;
    word = reinterpret_cast<const uint32_t*>(mask.words())[tile * kWarp + lane()];
    prefix_count = mask.count_before_tile(tile);
    const int through = warp_inclusive_sum(__popc(word));
    before = through - __popc(word);
    const int skipped = kSpan == kTile ? 0 : from_lane(before, owner(first, 0));
    count = from_lane(through, owner(first, kSpan - 1)) - skipped;
    before -= skipped;
    prefix_count += skipped;
    if (prefix_count + count > limit) {
      count = greater<int64_t>(0, limit - prefix_count);
      while (word && before + __popc(word) > count) word ^= 0x80000000u >> __clz(word);
    }
  }

  // The N elements at `offset` in the slice. The whole warp must call this.
  template <int N>
  __device__ VectorBits at(int64_t first, int offset) const {
    const uint32_t bits = from_lane(word, owner(first, offset));
    const int shift = offset % 32;
    return {bits >> shift & low_bits(N),
            from_lane(before, owner(first, offset)) + __popc(bits & ((1u << shift) - 1))};
  }

  __device__ static int owner(int64_t first, int offset) {
    return ((kSpan == kTile ? 0 : static_cast<unsigned>(first) % kTile) + offset) / 32;
  }
};

}  // namespace torchmask::cuda
