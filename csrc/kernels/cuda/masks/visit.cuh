// Writing one output for each true of a mask, element by element.
#pragma once

#include "../support/warp.cuh"

namespace torchmask::cuda {

// A visitor has two members. `output(o, k)` gives the address and stride of row o's outputs from
// the k-th on. `from(o, first)` returns a function that maps a true element's offset from position
// `first` to its output value.
template <class T>
struct Outputs {
  T* data;
  int step;
};

// The bits of kTiles tiles, with their prefix counts. A lane holds one word of each tile, and not
// adjacent words, so that a cluster of true elements is spread over many lanes. A WarpBits for each
// tile would take twice the scans, and up to 4% longer on a sparse mask.
template <int kTiles>
struct TileWords {
  uint32_t words[kTiles];
  int before[kTiles];    // True elements of these tiles before each word.
  int count = 0;         // True elements in these tiles.
  int64_t prefix_count;  // True elements before these tiles.

  __device__ TileWords(const PackedMask& mask, int64_t tile) {
    const uint32_t* own = reinterpret_cast<const uint32_t*>(mask.words()) + tile * kWarp + lane();
    const int tiles = overlap(tile, kTiles, mask.tiles());
#pragma unroll
    for (int t = 0; t < kTiles; ++t) words[t] = t == 0 || t < tiles ? own[t * kWarp] : 0;
    prefix_count = mask.count_before_tile(tile);

    // A tile's counts fit 16 bits, so one scan serves two tiles.
#pragma unroll
    for (int t = 0; t < kTiles; t += 2) {
      const int pair = __popc(words[t]) | (t + 1 < kTiles ? __popc(words[t + 1]) << 16 : 0);
      const int through = warp_inclusive_sum(pair), totals = from_lane(through, kWarp - 1);
#pragma unroll
      for (int half = 0; half < 2 && t + half < kTiles; ++half) {
        before[t + half] = count + ((through - pair) >> 16 * half & 0xffff);
        count += totals >> 16 * half & 0xffff;
      }
    }
  }
};

// A warp lists the offsets of the true elements of kTiles tiles in shared memory, then visits the
// list in order. So every lane has work however sparse the mask is, and the stores coalesce.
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
  // Backwards, since the bits that were packed last are still in L2.
  const int64_t tile = (grid.per_row.value() - 1 - span) * kTiles;
  TileWords<kTiles> trues(mask, tile);
  const int count = overlap(trues.prefix_count, trues.count, size);

  uint16_t* list = lists[warp()];
  const auto value_at = visitor.from(o, tile * kTile);
  for (int done = 0; done < count; done += kListed) {
    const int listed = lesser(kListed, count - done);
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      int& next = trues.before[t];
      for (uint32_t& rest = trues.words[t]; rest && next < listed; rest &= rest - 1) {
        list[padded(next++)] = t * kTile + lane() * 32 + __ffs(rest) - 1;
      }
      next -= kListed;
    }
    __syncwarp();  // Lanes visit trues that others listed.

    const auto out = visitor.output(o, trues.prefix_count + done);
    const auto exists = [&](int k) { return static_cast<unsigned>(k) < listed; };
    const int misalignment = reinterpret_cast<uintptr_t>(out.data) / sizeof(*out.data) % kWarp;
#pragma unroll 1
    for (int k = lane() - (kTiles == 1 ? misalignment : 0); k < listed; k += kBatch * kWarp) {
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

inline bool is_sparse(const PackedMask& mask, int64_t size) {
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

}  // namespace torchmask::cuda
