// The random stream behind every dropout mask. Released seeds keep their masks, so the results of
// this file must never change. docs/randomness.md defines them.
#pragma once

#include "arithmetic.h"

namespace torchmask {

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
struct Philox {
  static constexpr uint32_t kMultiplier0 = 0xD2511F53, kMultiplier1 = 0xCD9E8D57;
  static constexpr uint32_t kKeyStep0 = 0x9E3779B9, kKeyStep1 = 0xBB67AE85;
  static constexpr int kRounds = 10;

  struct Key {
    uint32_t low, high;

    TM_INLINE static Key of(uint64_t seed, uint32_t round) {
      return {static_cast<uint32_t>(seed) + round * kKeyStep0,
              static_cast<uint32_t>(seed >> 32) + round * kKeyStep1};
    }
  };

  uint32_t word[4];

  // Unrolled, with precomputed round keys, for hot loops. The counter is (block, 0, 0).
  TM_INLINE Philox(const Key (&keys)[kRounds], uint64_t block) : Philox(block, 0) {
    TM_UNROLL(kRounds)
    for (int round = 0; round < kRounds; ++round) mix(keys[round]);
  }

  // A loop, which needs few registers, for rare calls. The counter is (block, page, 0).
  TM_INLINE Philox(uint64_t seed, uint64_t block, uint32_t page) : Philox(block, page) {
    TM_UNROLL(1)
    for (int round = 0; round < kRounds; ++round) mix(Key::of(seed, round));
  }

  TM_INLINE uint32_t half(int lane) const { return word[lane / 2] >> lane % 2 * 16 & 0xffff; }

 private:
  TM_INLINE Philox(uint64_t block, uint32_t page)
      : word{static_cast<uint32_t>(block), static_cast<uint32_t>(block >> 32), page, 0} {}

  TM_INLINE void mix(const Key& key) {
    const uint64_t product0 = wide_product(word[0], kMultiplier0);
    const uint64_t product1 = wide_product(word[2], kMultiplier1);
    word[0] = static_cast<uint32_t>(product1 >> 32) ^ word[1] ^ key.low;
    word[1] = product1;
    word[2] = static_cast<uint32_t>(product0 >> 32) ^ word[3] ^ key.high;
    word[3] = product0;
  }
};

// Bit 2w is bit 15 of word w, and bit 2w + 1 is its bit 31.
TM_INLINE uint32_t gather_top_bits(const uint32_t (&words)[4]) {
#ifdef __CUDA_ARCH__
  int low, high;  // Each top bit becomes a byte of 0 or -1, for a dot product with its weight.
  asm("prmt.b32 %0, %1, %2, 0xfdb9;" : "=r"(low) : "r"(words[0]), "r"(words[1]));
  asm("prmt.b32 %0, %1, %2, 0xfdb9;" : "=r"(high) : "r"(words[2]), "r"(words[3]));
  return __dp4a(low, static_cast<int>(0xf8fcfeff), __dp4a(high, static_cast<int>(0x80c0e0f0), 0));
#else
  uint32_t bits = 0;
  for (int w = 0; w < 4; ++w) bits |= ((words[w] >> 15 & 1) | (words[w] >> 30 & 2)) << 2 * w;
  return bits;
#endif
}

// Decides which elements a seed keeps. An element is kept if its 32-bit random number is at least p
// * 2^32. The top 16 bits of that number come from one Philox call (page 0) and the bottom 16 from
// another (page 1).
class KeepRule {
 public:
  static constexpr int kBlock = 8;  // Elements served by one Philox call.

  uint64_t seed;
  uint32_t high;  // The threshold is high * 2^16 + low.
  uint32_t low;   // Reaches 2^16 at p = 1, when no draw is kept.

  KeepRule() = default;

  KeepRule(uint64_t seed, double p) {
    const auto threshold = static_cast<uint64_t>(p * 4294967296.0);
    high = lesser<uint64_t>(threshold >> 16, 0xffff);
    low = threshold - (uint64_t{high} << 16);
    minus_above_high_ = 0u - (high + 1) * 0x10001;
    minus_below_high_ = minus_above_high_ + 0x20001;
    overflowed_ = high == 0xffff ? ~0u : 0;
    set_seed(seed);
  }

  TM_INLINE void set_seed(uint64_t value) {
    seed = value;
    TM_UNROLL(Philox::kRounds)
    for (int round = 0; round < Philox::kRounds; ++round)
      keys_[round] = Philox::Key::of(seed, round);
  }

  TM_INLINE bool keeps_all() const { return high == 0 && low == 0; }

  // The keep bits of the eight elements of one Philox counter.
  TM_INLINE uint32_t block_bits(uint64_t block) const {
    const Philox top(keys_, block);
    uint32_t flags[4];
    return compare(top, flags) ? gather_top_bits(flags) : exact_bits(top, block);
  }

  // The same for several counters, as the top bit of each 16-bit half of four words. That is how
  // eight 16-bit elements lie in registers.
  template <int kBlocks>
  TM_INLINE void block_flags(const uint64_t (&blocks)[kBlocks],
                             uint32_t (&flags)[kBlocks][4]) const {
    bool decided = true;
    TM_UNROLL(kBlocks)
    for (int b = 0; b < kBlocks; ++b) decided &= compare(Philox(keys_, blocks[b]), flags[b]);
    if (decided) return;
    TM_UNROLL(kBlocks)
    for (int b = 0; b < kBlocks; ++b) {
      const uint32_t bits = exact_bits(Philox(seed, blocks[b], 0), blocks[b]);
      TM_UNROLL(4)
      for (int w = 0; w < 4; ++w)
        flags[b][w] = (bits >> 2 * w & 1) << 15 | bits >> (2 * w + 1) << 31;
    }
  }

  // The keep bits of elements [index, index + n), for n in [1, 56]. Higher bits are arbitrary.
  TM_INLINE uint64_t bits(uint64_t index, int n) const {
    uint64_t block = index / kBlock, found = 0;
    int done = -static_cast<int>(index % kBlock);
    TM_UNROLL(1)
    do {
      found = found >> kBlock | uint64_t{block_bits(block++)} << (64 - kBlock);
      done += kBlock;
    } while (done < n);
    return found >> (64 - done);
  }

 private:
  // Sets the top bit of each half that exceeds `high`, which nearly always decides. To spare
  // comparisons, one addition subtracts `high + 1` from both halves of a word, and its two carries
  // are the answers. The lower carry can change the upper half by one, so this returns false, for
  // the exact path to be taken, if any half is close to `high`.
  TM_INLINE bool compare(const Philox& top, uint32_t (&carries)[4]) const {
    uint32_t close = overflowed_;
    TM_UNROLL(4)
    for (int w = 0; w < 4; ++w) {
      const uint32_t word = top.word[w], sum = word + minus_above_high_;
      carries[w] = (word & minus_above_high_) | ((word | minus_above_high_) & ~sum);
      close |= sum ^ (word + minus_below_high_);  // A half changes sign between the two.
    }
    return !(close & 0x80008000);
  }

  TM_INLINE uint32_t exact_bits(const Philox& top, uint64_t block) const {
    const Philox bottom(seed, block, 1);
    uint32_t bits = 0;
    TM_UNROLL(kBlock)
    for (int lane = 0; lane < kBlock; ++lane) {
      bits |= uint32_t{top.half(lane) + (bottom.half(lane) >= low) > high} << lane;
    }
    return bits;
  }

  // Stored, or nvcc would work them out again for every block.
  Philox::Key keys_[Philox::kRounds];
  uint32_t minus_above_high_,
      minus_below_high_;  // -(high + 1) and about -(high - 1), in each half.
  uint32_t overflowed_;   // All ones when `high + 1` does not fit a half.
};

// A KeepRule whose seed may be in device memory, as under graph capture.
struct SeededRule {
  KeepRule rule;
  const int64_t* seed;  // Null when `rule` has it already.

  TM_INLINE KeepRule load() const {
    KeepRule loaded = rule;
    if (seed) loaded.set_seed(*seed);
    return loaded;
  }
};

}  // namespace torchmask
