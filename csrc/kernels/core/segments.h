// The parts of the segmented reduction that both devices share.
//
// Members are sorted by group, so each group is a segment of the sorted list. A group of millions
// would take one thread too long, so partial results are made first: one for each aligned block of
// 32 members, one for each block of 32 such blocks, and so on up a tree. A block gets one only if
// it lies inside a segment, past that segment's first member. On each level a segment then takes
// just its head and its tail, and the order of its additions depends only on where it lies.
#pragma once

#include "indices.h"
#include "reducer.h"

namespace torchmask {

constexpr int kFanOutBits = 5, kFanOut = 1 << kFanOutBits;
// A level is built only if a segment may have this many partial results on it, since each costs a
// pass.
constexpr int kLeastPartials = 8;
constexpr int kMostEntries = kLeastPartials * kFanOut;

// The entries of one level that a segment must take itself: those before its first whole block on
// the next level, and those after its last.
struct HeadAndTail {
  int64_t head_begin, tail_begin;
  int head, count;

  template <class Id>
  TM_INLINE Id at(int i) const {
    return i < head ? Id(head_begin) + i : Id(tail_begin) + (i - head);
  }

  TM_INLINE int64_t operator[](int i) const { return at<int64_t>(i); }
};

struct Segment {
  int64_t row;  // Of the output, or kNoRow if there is nothing to write.
  int64_t begin, end;

  TM_INLINE int64_t length() const { return end - begin; }

  // Returns the head and the tail, and becomes the blocks between them on the next level, if there
  // is one. A group skips the block at its first member, which has no partial result.
  TM_INLINE HeadAndTail climb(bool has_next_level, bool is_block) {
    const Segment own = *this;
    begin = (static_cast<uint64_t>(begin) >> kFanOutBits) + !is_block;
    end = static_cast<uint64_t>(end) >> kFanOutBits;
    if (!has_next_level || begin >= end) {
      begin = end;
      return {own.begin, 0, static_cast<int>(own.length()), static_cast<int>(own.length())};
    }
    return {own.begin, end << kFanOutBits, static_cast<int>((begin << kFanOutBits) - own.begin),
            static_cast<int>(own.length() - (length() << kFanOutBits))};
  }
};

// The segments that one pass reduces: the groups or, with a `block_span`, the blocks of one level.
struct Segments {
  int64_t members;
  int64_t rows;      // Of the output.
  Integers order;    // The members, sorted by group. Those of no group come last.
  Integers keys;     // The group of each member, in that order.
  Integers offsets;  // Optional: where each group starts, and where the last ends.
  int64_t block_span = 0;

  TM_INLINE Segment block(int64_t i) const {
    const int64_t begin = i * block_span, end = begin + block_span;
    const int64_t before = keys[begin - (i > 0)], last = keys[end - 1];
    return {(i > 0) & (last != kNoRow) & (before == last) ? i : kNoRow, begin, end};
  }

  // The group that starts at position k, if one does.
  TM_INLINE Segment run_at(int64_t k) const {
    const int64_t key = keys[k];
    if (key == kNoRow || (k > 0 && keys[k - 1] == key)) return {kNoRow, k, k};
    return {key, k, end_of_run(k, key)};
  }

  // Of the run that holds position `last`. The search is exponential, since most runs are short.
  TM_INLINE int64_t end_of_run(int64_t last, int64_t key) const {
    int64_t step = 1;
    for (; last + step < members && keys[last + step] == key; step *= 2) last += step;
    while (step /= 2) {
      if (last + step < members && keys[last + step] == key) last += step;
    }
    return last + 1;
  }
};

// How many of the n sorted numbers are below `value`. kNoRow counts as the greatest number.
TM_INLINE int64_t count_below(const Integers& sorted, int64_t n, uint64_t value) {
  int64_t low = 0;
  while (low < n) {
    const int64_t middle = static_cast<uint64_t>(low + n) / 2;
    if (static_cast<uint64_t>(sorted[middle]) < value) {
      low = middle + 1;
    } else {
      n = middle;
    }
  }
  return low;
}

}  // namespace torchmask
