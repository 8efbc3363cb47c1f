// Making a packed mask, and reading ranks from it.
#include <utility>

#include "tile.h"

namespace torchmask::cpu {
namespace {

// Returns the group's count.
int64_t pack_group(const job::Pack& job, int64_t group) {
  const PackedMask& packed = job.packed;
  const int64_t begin = group * PackedMask::kTilesPerGroup;
  const int64_t end = lesser(begin + PackedMask::kTilesPerGroup, packed.tiles());
  int64_t count = 0;
  for (int64_t tile = begin; tile < end; ++tile) {
    TileBits bits;
    bits.read(job.mask, tile * kTile, overlap(tile * kTile, kTile, packed.numel));
    if (job.claimed) {
      uint64_t* claimed = job.claimed + tile * kTileWords;
      for (int w = 0; w < kTileWords; ++w) claimed[w] |= bits.words[w] &= ~claimed[w];
    }
    std::copy_n(bits.words, kTileWords, packed.words() + tile * kTileWords);
    packed.tile_ranks()[tile] = count;
    count += simd().count(bits.words, kTileWords);
  }
  return count;
}

}  // namespace

template <>
void run(const job::Pack& job) {
  int64_t* ranks = job.packed.group_ranks();
  const int64_t groups = job.packed.groups();
  const int64_t group_bytes =
      PackedMask::kTilesPerGroup * kTile * greater(1, job.mask.element_size);
  parallel_for(groups, grain_for(group_bytes), [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) ranks[group] = pack_group(job, group);
  });
  int64_t total = 0;
  for (int64_t group = 0; group < groups; ++group) total += std::exchange(ranks[group], total);
  job.packed.write_header(total);
}

template <>
void run(const job::Rank& job) {
  if (job.positions.data) {
    return parallel_for(job.positions.count, grain_for(64), [&](int64_t begin, int64_t end) {
      for (int64_t j = begin; j < end; ++j) {
        const int64_t position = job.positions.row(j);
        job.ranks[j] = position == kNoRow ? kNoRow : job.mask.count_before(position);
      }
    });
  }
  for_each_tile(1, job.mask.numel, 8, [&](int64_t, int64_t tile, int64_t first, int n) {
    int64_t rank = job.mask.count_before_tile(tile);
    for (int64_t i = first; i < first + n; ++i) {
      const int64_t bit = job.mask.test(i);
      job.ranks[i] = rank | (bit - 1);
      rank += bit;
    }
  });
}

}  // namespace torchmask::cpu
