// A mask stored as one bit an element, with prefix sums that tell each tile of 1,024 elements where
// its output starts.
#pragma once

#include "layout.h"

namespace torchmask {

// A view of one int64 buffer, laid out alike on every device:
//
//   count | bits, 16 words a tile | trues before each tile in its group | trues before each group
//
// The prefix sum has two levels. The pass that writes the bits also writes the first level, so the
// second is a scan of only one number for each 32,768 elements. Bits past `numel` are zero.
struct PackedMask {
  static constexpr int kTile = 1024;
  static constexpr int kWordsPerTile = kTile / 64;
  static constexpr int kTilesPerGroup = 32;

  int64_t* buffer;
  int64_t numel;

  // A template so that it also takes a symbolic size.
  template <class Int>
  static Int buffer_size(const Int& numel) {
    const Int tiles = (numel + (kTile - 1)) / kTile;
    return tiles * (kWordsPerTile + 1) + (tiles + (kTilesPerGroup - 1)) / kTilesPerGroup + kHeader;
  }

  TM_INLINE int64_t tiles() const { return static_cast<uint64_t>(numel + kTile - 1) / kTile; }
  TM_INLINE int64_t groups() const { return ceil_div(tiles(), kTilesPerGroup); }

  // The k-th mask in a run of consecutive buffers that starts with this one.
  TM_INLINE PackedMask sibling(int64_t k) const {
    return {buffer + k * (group_prefixes() + groups() - buffer), numel};
  }

  TM_INLINE int64_t& count() const { return buffer[0]; }
  TM_INLINE uint64_t* words() const { return reinterpret_cast<uint64_t*>(buffer + kHeader); }
  TM_INLINE int64_t* tile_prefixes() const { return buffer + kHeader + tiles() * kWordsPerTile; }
  TM_INLINE int64_t* group_prefixes() const { return tile_prefixes() + tiles(); }

  // The header is the count, padded with zeros so that the bits start on a 32-byte sector.
  TM_INLINE void write_header(int64_t total) const {
    for (int i = 0; i < kHeader; ++i) buffer[i] = i == 0 ? total : 0;
  }

  TM_INLINE bool test(int64_t i) const { return words()[i >> 6] >> (i & 63) & 1; }

  TM_INLINE int64_t count_before_tile(int64_t tile) const {
    return group_prefixes()[static_cast<uint64_t>(tile) / kTilesPerGroup] + tile_prefixes()[tile];
  }

  // The number of true elements before position i, for i in [0, numel].
  TM_INLINE int64_t count_before(int64_t i) const {
    if (i == numel) return count();
    const int64_t tile = i / kTile;
    int64_t prefix_count = count_before_tile(tile);
    for (int64_t w = tile * kWordsPerTile; w < i >> 6; ++w) prefix_count += popcount(words()[w]);
    return prefix_count + popcount(words()[i >> 6] & ((uint64_t{1} << (i & 63)) - 1));
  }

 private:
  static constexpr int kHeader = 4;
};

// A source for read_bits.
struct StoredBits {
  const uint64_t* words;

  TM_INLINE uint32_t operator()(int64_t offset, int n) const {
    const int shift = offset & 63;
    const uint64_t* word = words + (offset >> 6);
    return word[0] >> shift | (shift + n > 64 ? word[1] << (64 - shift) : 0);
  }
};

// A mask as the user gave it: elements of any dtype, or bits that are packed already.
struct MaskView : View {
  static constexpr int kBits = 0;

  int element_size = kBits;
  // An element is true when it has one of these bits, which leave out the signs of floats. The
  // pattern repeats to fill the word.
  uint64_t significant = ~uint64_t{0};
};

}  // namespace torchmask
