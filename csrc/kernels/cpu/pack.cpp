// Making a packed mask, and reading prefix counts from it.
#include <utility>

#include "tile.h"

namespace torchmask::cpu {
namespace {

// Writes each mask's count for the group where its prefix count will be. The caller then scans
// them.
void pack_group(const job::Pack& job, int64_t group) {
  const int64_t begin = group * PackedMask::kTilesPerGroup;
  const int64_t end = lesser(begin + PackedMask::kTilesPerGroup, job.first.tiles());
  uint64_t claimed[PackedMask::kTilesPerGroup][kTileWords] = {};
  for (int64_t k = 0; k < job.count; ++k) {
    const PackedMask packed = job.first.sibling(k);
    int64_t count = 0;
    for (int64_t tile = begin; tile < end; ++tile) {
      TileBits bits;
      bits.read(job.masks[k], tile * kTile, overlap(tile * kTile, kTile, packed.numel));
      if (job.count > 1) {
        uint64_t* taken = claimed[tile - begin];
        for (int w = 0; w < kTileWords; ++w) taken[w] |= bits.words[w] &= ~taken[w];
      }
      std::copy_n(bits.words, kTileWords, packed.words() + tile * kTileWords);
      packed.tile_prefixes()[tile] = count;
      count += simd().count(bits.words, kTileWords);
    }
    packed.group_prefixes()[group] = count;
  }
}

}  // namespace

template <>
void run(const job::Pack& job) {
  const int64_t groups = job.first.groups();
  const int64_t group_bytes =
      job.count * PackedMask::kTilesPerGroup * kTile * greater(1, job.masks[0].element_size);
  parallel_for(groups, grain_for(group_bytes), [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) pack_group(job, group);
  });
  for (int64_t k = 0; k < job.count; ++k) {
    int64_t* prefix_counts = job.first.sibling(k).group_prefixes();
    int64_t total = 0;
    for (int64_t group = 0; group < groups; ++group)
      total += std::exchange(prefix_counts[group], total);
    job.first.sibling(k).write_header(total);
  }
}

template <>
void run(const job::CountBefore& job) {
  if (job.positions.data) {
    return parallel_for(job.positions.count, grain_for(64), [&](int64_t begin, int64_t end) {
      for (int64_t j = begin; j < end; ++j) {
        const int64_t position = job.positions.row(j);
        job.output[j] = position == kNoRow ? kNoRow : job.mask.count_before(position);
      }
    });
  }
  for_each_tile(1, job.mask.numel, 8, [&](int64_t, int64_t tile, int64_t first, int n) {
    int64_t prefix_count = job.mask.count_before_tile(tile);
    for (int64_t i = first; i < first + n; ++i) {
      const int64_t bit = job.mask.test(i);
      job.output[i] = prefix_count | (bit - 1);
      prefix_count += bit;
    }
  });
}

}  // namespace torchmask::cpu
