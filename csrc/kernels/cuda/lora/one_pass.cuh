// job::DropoutProduct on 16-bit operands. It passes over x once, and makes its mask once, for all
// of the job's outputs.
//
// A block takes a band of features over a span of tokens, which it goes down in steps of 16. Each
// warp has its own columns of the band, and keeps its part of w and of w_out in registers. y_out is
// summed over the block's warps at each step. finish_sums then adds y_out over the bands, and w_out
// over the spans.
//
// A lane holds eight adjacent features of a token: one 16-byte access, and one Philox call. Word i
// of all lanes is then an 8x8 matrix whose columns are scattered features. The order of a sum's
// terms is free, so that goes to the tensor cores as it is, and w is loaded in the same order.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <atomic>

#include "fragments.cuh"
#include "kernels.h"

namespace torchmask::cuda {
namespace one_pass {

using Job = job::DropoutProduct;
using Eight = Vec<uint16_t>;

constexpr int kBlockWarps = 8, kBlockThreads = kBlockWarps * kWarp;
constexpr int kStep = 16;        // Tokens.
constexpr int kPatchWidth = 32;  // A patch is a step's tokens by this many features.
constexpr int kRankTile = 16;

enum Outputs { kY = 1, kX = 2, kW = 4 };

template <class TypeOf, int kOutputs, int kRankTilesOf>
struct Config {
  using Type = TypeOf;
  static constexpr bool kMakesY = kOutputs & kY, kMakesX = kOutputs & kX, kMakesW = kOutputs & kW;
  static constexpr int kRankTiles = kRankTilesOf;
  // Patches a warp. Its sums for w_out must fit its registers.
  static constexpr int kPatches = kMakesW && kRankTiles > 2 ? 1 : 2;
  static constexpr int kBandWidth = kBlockWarps * kPatches * kPatchWidth;
  static constexpr int kResidentBlocks = kRankTiles * (kMakesW ? 2 : 1) <= 2 ? 2 : 1;
  static constexpr int kStages = tuning::kProductPatches / kPatches;

  struct Shared {
    // A thread reads only what it copied itself, so these need no barrier.
    uint4 stages[kStages][kPatches][2][kBlockThreads];
    // Each warp's part of a tile of y_out. With two buffers, one barrier a tile is enough.
    float4 y_parts[kMakesY ? 2 : 1][kMakesY ? kBlockWarps : 1][2][kWarp];
  };
};

struct Grid {
  Divider bands;
  int64_t span;  // Tokens.
  float *y_parts, *w_parts;
};

// Starts a copy of 16 bytes, or of zeros, to shared memory. Only rereads gain from passing through
// L1.
template <bool kThroughL1>
__device__ void copy_async(uint4* to, const void* from, bool exists) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(to), bytes = exists ? 16 : 0;
  if constexpr (kThroughL1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes)
                 : "memory");
  }
#endif
}

// One warp's work. Outside the matrices, operands are zeros and nothing is stored.
template <class C>
class Warp {
  using Type = typename C::Type;
  static constexpr int kPatches = C::kPatches, kRankTiles = C::kRankTiles;

 public:
  // Both are indexed by token (g, then g + 8), and then by word.
  using Patch = uint32_t[2][4];
  // y for one step, as the `a` operand of each rank tile.
  struct Y {
    uint32_t tiles[kRankTiles][4];
  };

  __device__ Warp(const Job& job, typename C::Shared& shared, int64_t band, int64_t first,
                  int tokens)
      : job_(job),
        shared_(shared),
        first_(first),
        tokens_(tokens),
        column_(band * C::kBandWidth + warp() * kPatches * kPatchWidth + lane_in_group() * 8),
        width_(overlap(column_, C::kBandWidth, job.features)) {}

  // The matrix that is streamed in is x, or the addend if x is not needed.
  __device__ void prefetch(int step) {
    constexpr bool kAddend = !C::kMakesY && !C::kMakesW;
    const auto* matrix = static_cast<const uint16_t*>(kAddend ? job_.addend : job_.x);
    if (kAddend && !matrix) return;
    const int64_t stride = kAddend ? job_.addend_stride : job_.features;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint16_t* row = matrix + (first_ + token(step, half)) * stride + column_;
#pragma unroll
      for (int patch = 0; patch < kPatches; ++patch) {
        const bool inside = exists(step, patch, half);
        copy_async<kAddend>(slot(step, patch, half), inside ? row + patch * kPatchWidth : matrix,
                            inside);
      }
    }
    __pipeline_commit();
  }

  __device__ void read_prefetched(int step, int patch, Patch& x) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 v = *slot(step, patch, half);
      x[half][0] = v.x, x[half][1] = v.y, x[half][2] = v.z, x[half][3] = v.w;
    }
  }

  // Rounds w to Type. For x_out the sum runs over ranks, so the matrices are transposed.
  template <class Stored>
  __device__ void load_w() {
    const Job::Weight& w = job_.w;
#pragma unroll
    for (int k = 0; k < kPatches * kRankTiles * 2; ++k) {
      const int patch = k % kPatches, r = k / kPatches * 8 + lane_group();
      const bool inside = r < job_.rank && patch * kPatchWidth < width_;
      const auto* from = static_cast<const BitsOf<Stored>*>(w.data) + r * w.rank_stride +
                         (column_ + patch * kPatchWidth) * w.feature_stride;
      float values[8];
#pragma unroll
      for (int e = 0; e < 8; ++e)
        values[e] = Stored::widen(inside ? from[e * w.feature_stride] : 0);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        w_[patch][k / kPatches][i] = Type::narrow(values[2 * i], values[2 * i + 1]);
    }
  }

  __device__ void transpose_w() {
#pragma unroll
    for (int k = 0; k < kPatches * kRankTiles * 8; ++k) {
      uint32_t& matrix = w_[k / 4 % kPatches][k / 4 / kPatches][k % 4];
      matrix = transposed(matrix);
    }
  }

  __device__ Y load_y(int step) const {
    Y y;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* row = static_cast<const uint32_t*>(job_.y) +
                        (first_ + token(step, half)) * (job_.rank / 2) + lane_in_group();
#pragma unroll
      for (int k = 0; k < kRankTiles * 2; ++k) {
        const bool inside = token(step, half) < tokens_ && k * 8 + lane_in_group() * 2 < job_.rank;
        y.tiles[k / 2][k % 2 * 2 + half] = inside ? row[k * 4] : 0;
      }
    }
    return y;
  }

  // Ones and zeros. Dropping is a product with these, so that a dropped NaN stays NaN.
  __device__ void make_mask(const KeepRule& rule, int step, int patch, Patch& mask) const {
    const uint64_t index =
        (first_ + token(step, 0)) * job_.features + column_ + patch * kPatchWidth;
    rule.block_flags<2>({index / 8, index / 8 + job_.features}, mask);  // Eight tokens apart.
#pragma unroll
    for (int k = 0; k < 8; ++k) mask[k / 4][k % 4] = ones_where<Type>(mask[k / 4][k % 4]);
  }

  __device__ static void apply_mask(const Patch& mask, Patch& x) {
#pragma unroll
    for (int k = 0; k < 8; ++k)
      x[k / 4][k % 4] = multiply_pairs<Type>(x[k / 4][k % 4], mask[k / 4][k % 4]);
  }

  // scale * y w, plus the addend if there is one.
  __device__ void make_x(const Y& y, int patch, const Patch* addend, Patch& x) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float sums[4] = {};
#pragma unroll
      for (int tile = 0; tile < kRankTiles; ++tile) {
        mma_16bit<Type>(sums, y.tiles[tile], {w_[patch][2 * tile][i], w_[patch][2 * tile + 1][i]});
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float low = sums[2 * half] * job_.scale, high = sums[2 * half + 1] * job_.scale;
        if (addend)
          low += Type::widen((*addend)[half][i]), high += Type::widen((*addend)[half][i] >> 16);
        x[half][i] = Type::narrow(low, high);
      }
    }
  }

  __device__ void store_x(int step, int patch, const Patch& x) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto* row = static_cast<uint16_t*>(job_.x_out) + (first_ + token(step, half)) * job_.features;
      const Eight eight{{x[half][0], x[half][1], x[half][2], x[half][3]}};
      if (exists(step, patch, half)) eight.store_aligned(row + column_ + patch * kPatchWidth);
    }
  }

  __device__ static Y transpose_y(const Y& y) {
    Y result;
#pragma unroll
    for (int k = 0; k < kRankTiles * 4; ++k)
      result.tiles[k / 4][k % 4] = transposed(y.tiles[k / 4][k % 2 * 2 + k / 2 % 2]);
    return result;
  }

  __device__ void add_to_w(const Y& y_transposed, int patch, const Patch& x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t b[2] = {transposed(x[0][i]), transposed(x[1][i])};
#pragma unroll
      for (int tile = 0; tile < kRankTiles; ++tile)
        mma_16bit<Type>(w_sums_[patch][tile][i], y_transposed.tiles[tile], b);
    }
  }

  // `part` is [rank, features].
  __device__ void store_w(float* part) const {
#pragma unroll
    for (int k = 0; k < kPatches * kRankTiles * 2; ++k) {
      const int patch = k % kPatches, tile = k / kPatches / 2, half = k / kPatches % 2;
      const int r = tile * kRankTile + half * 8 + lane_group();
      float values[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) values[e] = w_sums_[patch][tile][e / 2][half * 2 + e % 2];
      auto* to =
          reinterpret_cast<uint32_t*>(part + r * job_.features + column_ + patch * kPatchWidth);
      if (r < job_.rank && patch * kPatchWidth < width_) narrow<Float>(values).store_aligned(to);
    }
  }

  // `part` is [tokens, rank]. The whole block must call this.
  __device__ void store_y(int step, const Patch (&x)[kPatches], float* part) const {
#pragma unroll
    for (int tile = 0; tile < kRankTiles; ++tile) {
      auto& by_warp = shared_.y_parts[(step * kRankTiles + tile) % 2];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float sums[4] = {};
#pragma unroll
        for (int k = 0; k < kPatches * 2; ++k) {
          const int patch = k / 2, i = k % 2 * 2;
          const auto& w = w_[patch][2 * tile + side];
          mma_16bit<Type>(sums,
                          {x[patch][0][i], x[patch][1][i], x[patch][0][i + 1], x[patch][1][i + 1]},
                          {w[i], w[i + 1]});
        }
        by_warp[warp()][side][lane()] = {sums[0], sums[1], sums[2], sums[3]};
      }
      __syncthreads();  // Each thread adds up one element from the parts of all warps.

      static_assert(kBlockThreads == kStep * kRankTile);
      float total = 0;
#pragma unroll
      for (int w = 0; w < kBlockWarps; ++w)
        total += reinterpret_cast<const float*>(by_warp[w])[threadIdx.x];
      const int side = threadIdx.x / (4 * kWarp), holder = threadIdx.x / 4 % kWarp,
                c = threadIdx.x % 4;
      const int t = step * kStep + holder / 4 + c / 2 * 8;
      const int r = tile * kRankTile + side * 8 + holder % 4 * 2 + c % 2;
      if (t < tokens_ && r < job_.rank) part[(first_ + t) * job_.rank + r] = total;
    }
  }

 private:
  // Counted from the start of the span.
  __device__ static int token(int step, int half) { return step * kStep + half * 8 + lane_group(); }

  __device__ bool exists(int step, int patch, int half) const {
    return token(step, half) < tokens_ && patch * kPatchWidth < width_;
  }

  __device__ uint4* slot(int step, int patch, int half) const {
    return &shared_.stages[static_cast<unsigned>(step) % C::kStages][patch][half][threadIdx.x];
  }

  const Job& job_;
  typename C::Shared& shared_;
  int64_t first_;  // The span's first token.
  int tokens_;
  int64_t column_;  // This lane's first feature.
  int width_;       // Features from there to the end of the row, or enough of them.
  uint32_t w_[kPatches][kRankTiles * 2][4];
  float w_sums_[kPatches][kRankTiles][4][4] = {};
};

template <class C>
__global__ __launch_bounds__(kBlockThreads, C::kResidentBlocks) void one_pass_kernel(
    const __grid_constant__ Job job, const __grid_constant__ Grid grid) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 memory[];
  constexpr bool kReadsX = C::kMakesY || C::kMakesW, kReadsY = C::kMakesX || C::kMakesW;
  const auto [span, band] = grid.bands.divide(blockIdx.x);
  const int tokens = overlap(span * grid.span, grid.span, job.tokens);
  Warp<C> own(job, *reinterpret_cast<typename C::Shared*>(memory), band, span * grid.span, tokens);

#pragma unroll
  for (int step = 0; step < C::kStages - 1; ++step) own.prefetch(step);
  typename Warp<C>::Y next_y{};
  if constexpr (kReadsY) next_y = own.load_y(0);
  if constexpr (C::kMakesY || C::kMakesX) {
    job.w.type == Number::kFloat ? own.template load_w<Float>()
                                 : own.template load_w<typename C::Type>();
  }
  if constexpr (C::kMakesX) own.transpose_w();
  const KeepRule rule = job.rule.load();
  const bool drops = !rule.keeps_all();

#pragma unroll 1
  for (int step = 0; step * kStep < tokens; ++step) {
    own.prefetch(step + C::kStages - 1);
    const auto y = next_y;
    if constexpr (kReadsY) next_y = own.load_y(step + 1);
    const auto y_transposed = C::kMakesW ? own.transpose_y(y) : y;

    typename Warp<C>::Patch x[C::kPatches];
#pragma unroll
    for (int patch = 0; patch < C::kPatches; ++patch) {
      typename Warp<C>::Patch mask, result;
      if (drops) own.make_mask(rule, step, patch, mask);
      if (patch == 0) __pipeline_wait_prior(C::kStages - 1);
      if (kReadsX || job.addend) own.read_prefetched(step, patch, x[patch]);
      if (kReadsX && drops) own.apply_mask(mask, x[patch]);
      if constexpr (C::kMakesW) own.add_to_w(y_transposed, patch, x[patch]);
      if constexpr (C::kMakesX) {
        !kReadsX&& job.addend ? own.make_x(y, patch, &x[patch], result)
                              : own.make_x(y, patch, nullptr, result);
        if (drops) own.apply_mask(mask, result);
        own.store_x(step, patch, result);
      }
    }
    if constexpr (C::kMakesY) own.store_y(step, x, grid.y_parts + band * job.tokens * job.rank);
  }
  if constexpr (C::kMakesW) own.store_w(grid.w_parts + int64_t{span} * job.rank * job.features);
#endif
}

// How many blocks the GPU holds at once. The first call on a device also grants the kernel its
// shared memory.
template <class C>
int resident_blocks() {
  static std::atomic<int> by_device[128];  // torch numbers devices in a signed byte.
  int device = 0;
  check(cudaGetDevice(&device));
  if (const int known = by_device[device]) return known;
  constexpr int kBytes = sizeof(typename C::Shared);
  check(cudaFuncSetAttribute(one_pass_kernel<C>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kBytes));
  int blocks = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, one_pass_kernel<C>, kBlockThreads,
                                                      kBytes));
  return by_device[device] = lesser(blocks, C::kResidentBlocks) * multiprocessors();
}

// Each span of tokens writes a partial sum of w_out. So there are only as many spans as it takes
// for the blocks to fill the GPU once.
template <class C>
bool launch_one_pass(const Job& job, const Queue& queue) {
  const int64_t bands = ceil_div(job.features, C::kBandWidth);
  const int64_t wanted = greater<int64_t>(1, resident_blocks<C>() / bands);
  const int64_t span = lesser<int64_t>(ceil_div(job.tokens, wanted * kStep), 1 << 20) * kStep;
  const int64_t spans = ceil_div(job.tokens, span);
  PartialSums y, w;
  if (C::kMakesY) y = {queue.scratch<float>(bands * job.tokens * job.rank), bands};
  if (C::kMakesW) w = {queue.scratch<float>(spans * job.rank * job.features), spans};
  launch<kBlockThreads, sizeof(typename C::Shared)>(queue, one_pass_kernel<C>, bands * spans, job,
                                                    Grid{Divider(bands), span, y.parts, w.parts});
  if (C::kMakesY || C::kMakesW) finish_sums(job, y, w, queue);
  return true;
}

template <class Type, int kOutputs>
bool launch_for_rank(const Job& job, const Queue& queue) {
  if (job.rank <= kRankTile) return launch_one_pass<Config<Type, kOutputs, 1>>(job, queue);
  if (job.rank <= 2 * kRankTile) return launch_one_pass<Config<Type, kOutputs, 2>>(job, queue);
  if constexpr (kOutputs == (kY | kW))
    return false;  // That drops nothing, so cuBLAS takes it.
  else
    return launch_one_pass<Config<Type, kOutputs, Job::kMaxRank / kRankTile>>(job, queue);
}

}  // namespace one_pass

template <class Type>
bool try_one_pass(const job::DropoutProduct& job, const Queue& queue) {
  using namespace one_pass;
  if (job.x_type != job.type || job.rank % 2 != 0 || job.features < tuning::kOnePassFeatures)
    return false;
  const bool makes_w = job.w_out.data;
  if (job.y_out)
    return (makes_w ? launch_for_rank<Type, kY | kW> : launch_for_rank<Type, kY>)(job, queue);
  if (job.x_out)
    return (makes_w ? launch_for_rank<Type, kX | kW> : launch_for_rank<Type, kX>)(job, queue);
  return launch_for_rank<Type, kW>(job, queue);
}

}  // namespace torchmask::cuda
