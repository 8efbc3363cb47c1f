// Finds the last member that has each id, with no sort. An open-addressed hash table holds one
// member for each id, and a later member with the same id takes its slot.
#pragma once

#include "indices.h"

namespace torchmask {

struct LastOfEach {
  int64_t members, size;
  Integers ids;
  // As wide as the ids, with kNoRow where empty. If there are as many as `size`, each id has its
  // own. Otherwise their number is a power of two, and at least twice that of the members.
  Integers slots;
  int64_t capacity;

  static int64_t capacity_for(int64_t members, int64_t size) {
    return lesser(size, int64_t{2} << (64 - __builtin_clzll(members | 1)));
  }

  // The slot that holds a member with this id, or else an empty one. `read(slot)` gives its member.
  template <class Read>
  TM_INLINE int64_t find(int64_t id, const Read& read) const {
    if (capacity == size) return id;
    uint64_t hash = id * 0x9E3779B97F4A7C15ull;  // Fibonacci hashing.
    for (hash ^= hash >> 32;; ++hash) {
      const int64_t slot = hash & (capacity - 1), member = read(slot);
      if (member == kNoRow || ids[member] == id) return slot;
    }
  }

  // Once every member has been entered: the last with the same id, or kNoRow if it has none.
  TM_INLINE int64_t last_like(int64_t member) const {
    const int64_t id = ids[member];
    return id == kNoRow ? kNoRow : slots[find(id, [&](int64_t slot) { return slots[slot]; })];
  }
};

}  // namespace torchmask
