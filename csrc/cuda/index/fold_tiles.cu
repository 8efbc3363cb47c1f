// A reduction along a short axis, in shared memory. A warp keeps the accumulators of one tile of
// the table there, and takes the terms in their order, so the result repeats and is rounded once.
#include "../support/warp.cuh"
#include "combine.cuh"
#include "pairs.cuh"

namespace torchmask::cuda {
namespace {

using Job = job::FoldTiles;

struct Grid {
  Divider tiles_across, count, width;
};

// Tiles at the table's edges have the full shape, and skip what lies outside.
template <class Type, class Int, Kind kKind>
class Tile {
  using Bits = BitsOf<Type>;

 public:
  __device__ Tile(const Job& job, const Grid& grid, float* words)
      : job_(job), grid_(grid), sums_(words), counts_(reinterpret_cast<int*>(words) + job.slots()) {
    const auto [along, across] = grid.tiles_across.divide(grid_warp());
    top_ = along * job.height, left_ = across * job.width;
    height_ = overlap(top_, job.height, job.outer), width_ = overlap(left_, job.width, job.inner);
  }

  __device__ void clear() const {
    for (int slot = lane(); slot < job_.slots(); slot += kWarp) {
      sums_[slot] = kKind == Kind::kSum ? -0.0f : identity_of<float>(job_.reduction);
      if (job_.keeps_counts()) counts_[slot] = 0;
    }
  }

  __device__ void take_members() const {
    constexpr int kBatch = tuning::kScatterElements;
    const uint32_t axis = job_.length;
#pragma unroll 1
    for (uint32_t done = 0; done < height_ * uint32_t(job_.count) * job_.width;
         done += kBatch * kWarp) {
      Int numbers[kBatch];
      int slots[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const auto [row, b] = grid_.width.divide(done + u * kWarp + lane());
        const auto [a, j] = grid_.count.divide(row);
        const bool exists = a < height_ && b < width_;
        numbers[u] = exists ? ((top_ + a) * Int(job_.count) + j) * Int(job_.inner) + left_ + b : 0;
        slots[u] = exists ? int(a * axis * job_.width + b) : -1;
      }
      const SomePairs<Int, kBatch> own(job_.pairs, numbers);
      Vec<Bits, 1> terms[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u)
        terms[u] =
            terms[u].load_aligned(static_cast<const Bits*>(job_.pairs.members) + own.at[u].member);
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const int position = job_.pairs.indices.resolve(own.index[u]);
        fold(slots[u] < 0 || position == kNoRow ? -1 : slots[u] + position * job_.width,
             Type::widen(terms[u].get(0)));
      }
    }
  }

  __device__ void write() const {
    constexpr int kBatch = tuning::kGatherElements;
    const auto* base = static_cast<const Bits*>(job_.base);
#pragma unroll 1
    for (uint32_t done = lane(); done < height_ * job_.length * job_.width;
         done += kBatch * kWarp) {
      Int offsets[kBatch];
      Vec<Bits, 1> old[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const auto [row, b] = grid_.width.divide(done + u * kWarp);
        const bool exists = row < height_ * job_.length && b < width_;
        offsets[u] =
            exists ? (top_ * job_.length + row) * Int(job_.inner) + left_ + b : kNowhere<Int>;
        if (base && exists) old[u] = old[u].load_aligned(base + offsets[u]);
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (offsets[u] == kNowhere<Int> || (job_.in_place && counts_[done + u * kWarp] == 0))
          continue;
        const float value[1] = {result(done + u * kWarp, Type::widen(old[u].get(0)))};
        static_cast<Bits*>(job_.pairs.table)[offsets[u]] = narrow<Type>(value).get(0);
      }
    }
  }

 private:
  __device__ float combined(float a, float b) const {
    return combine(kKind, job_.reduction == Reduction::kMax, a, b);
  }

  // Lanes that share a slot take turns. The whole warp must call this.
  __device__ void fold(int slot, float term) const {
    const bool may_collide = job_.width < kWarp;
    const unsigned sharers = may_collide ? __match_any_sync(kAllLanes, slot) : 0;
    int turn = slot < 0 ? -1 : __popc(sharers & low_bits(lane()));
    do {
      if (turn == 0) {
        sums_[slot] = combined(sums_[slot], term);
        if (job_.keeps_counts()) ++counts_[slot];
      }
      __syncwarp();  // Another lane may take this slot next.
    } while (may_collide && __any_sync(kAllLanes, --turn >= 0));
  }

  __device__ float result(int slot, float old) const {
    if (job_.keeps_counts() && counts_[slot] == 0) return old;
    const float total = job_.includes_base ? combined(sums_[slot], old) : sums_[slot];
    return job_.reduction == Reduction::kMean ? mean_of(total, counts_[slot] + job_.includes_base)
                                              : total;
  }

  const Job& job_;
  const Grid& grid_;
  float* sums_;
  int* counts_;
  Int top_, left_;
  uint32_t height_, width_;
};

template <class Type, class Int, Kind kKind>
__global__ __launch_bounds__(kThreads) void fold_tiles_kernel(const __grid_constant__ Job job,
                                                              const __grid_constant__ Grid grid) {
  __shared__ float words[kWarps][Job::kWords];
  if (grid_warp() >= job.tiles) return;
  const Tile<Type, Int, kKind> tile(job, grid, words[warp()]);
  tile.clear();
  __syncwarp();  // Any lane may fold into any slot.
  tile.take_members();
  tile.write();
}

}  // namespace

template <>
void run(const Job& job, const Queue& queue) {
  const Grid grid{Divider(ceil_div(job.inner, job.width)), Divider(job.count), Divider(job.width)};
  with_number(job.type, [&](auto type) {
    with_offset_type(job.pairs, [&](auto offset) {
      using Type = decltype(type);
      using Int = decltype(offset);
      if constexpr (std::is_same_v<typename Type::F, float>) {
        launch(queue,
               is_sum(job.reduction) ? fold_tiles_kernel<Type, Int, Kind::kSum>
                                     : fold_tiles_kernel<Type, Int, Kind::kExtreme>,
               ceil_div(job.tiles, kWarps), job, grid);
      }
    });
  });
}

}  // namespace torchmask::cuda
