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

  uint32_t word[4];

  // A call that is rarely made should not be unrolled: its registers would cost every thread.
  template <int kUnrolled = kRounds>
  TM_INLINE static Philox of(uint64_t key, uint64_t block, uint32_t page) {
    Philox state{{static_cast<uint32_t>(block), static_cast<uint32_t>(block >> 32), page, 0}};
    uint32_t* word = state.word;
    uint32_t key0 = key, key1 = key >> 32;
    TM_UNROLL(kUnrolled)
    for (int round = 0; round < kRounds; ++round) {
      const uint64_t product0 = wide_product(word[0], kMultiplier0);
      const uint64_t product1 = wide_product(word[2], kMultiplier1);
      word[0] = static_cast<uint32_t>(product1 >> 32) ^ word[1] ^ key0;
      word[1] = product1;
      word[2] = static_cast<uint32_t>(product0 >> 32) ^ word[3] ^ key1;
      word[3] = product0;
      key0 += kKeyStep0;
      key1 += kKeyStep1;
    }
    return state;
  }

  // One bit for each of the eight 16-bit halves: whether it is greater than `bound`.
  TM_INLINE uint32_t halves_above(uint32_t bound) const {
    const uint32_t limit = bound << 16 | 0xffff;
    uint32_t bits = 0;
    TM_UNROLL(4)
    for (int w = 0; w < 4; ++w) {
      if (word[w] << 16 > limit) bits |= 1u << (2 * w);
      if (word[w] > limit) bits |= 2u << (2 * w);
    }
    return bits;
  }

  TM_INLINE bool any_half_equals(uint32_t value) const {
    uint32_t borrows = 0;
    TM_UNROLL(4)
    for (int w = 0; w < 4; ++w) {
      const uint32_t difference = word[w] ^ (value * 0x10001);
      borrows |= (difference - 0x10001) & ~difference;
    }
    return borrows & 0x80008000;
  }

  TM_INLINE uint32_t halves_at_least(uint32_t bound) const {
    return bound == 0 ? 0xff : halves_above(bound - 1);
  }
};

// Which elements a seed keeps. An element's draw is 16 bits of page 0 over 16 bits of page 1.
struct KeepRule {
  static constexpr int kBlock = 8;  // Elements served by one Philox call.

  uint64_t seed;
  uint32_t high;  // The threshold is high * 2^16 + low.
  uint32_t low;   // Reaches 2^16 at p = 1, when no draw is kept.

  KeepRule() = default;

  KeepRule(uint64_t seed, double p) : seed(seed) {
    const auto threshold = static_cast<uint64_t>(p * 4294967296.0);
    high = lesser<uint64_t>(threshold >> 16, 0xffff);
    low = threshold - (uint64_t{high} << 16);
  }

  TM_INLINE uint32_t block_bits(uint64_t block) const {
    const Philox top = Philox::of(seed, block, 0);
    uint32_t keep = top.halves_above(high);
    if (top.any_half_equals(high)) {  // One block in 8,192.
      keep |= top.halves_at_least(high) & Philox::of<1>(seed, block, 1).halves_at_least(low);
    }
    return keep;
  }

  // The n bits from `index`, for n in [1, 32], and anything above them.
  TM_INLINE uint32_t bits(uint64_t index, int n) const {
    const int skipped = index % kBlock;
    uint64_t block = index / kBlock, found = 0;
    int done = 0;
    TM_UNROLL(1)
    do {
      found |= uint64_t{block_bits(block++)} << done;
      done += kBlock;
    } while (done < skipped + n);
    return found >> skipped;
  }
};

// A rule whose seed may still lie in the memory of the device that will apply it.
struct SeededRule {
  KeepRule rule;
  const int64_t* seed;  // Null when `rule` has it already.

  TM_INLINE KeepRule load() const {
    KeepRule loaded = rule;
    if (seed) loaded.seed = *seed;
    return loaded;
  }
};

}  // namespace torchmask
