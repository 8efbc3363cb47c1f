// Writing one output for each true of a mask, element by element.
#pragma once

#include "warp.cuh"

namespace torchmask::cuda {

// A visitor has two members. `output(o, rank)` says where row o's outputs go, from that rank on.
// `from(o, first)` gives a function from a true's offset after position `first` to its output.
template <class T>
struct Outputs {
  T* data;
  int step;
};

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
