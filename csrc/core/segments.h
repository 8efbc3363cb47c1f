// The parts of the segmented reduction that both devices share.
//
// Members are sorted by group, so each group is a segment of the sorted list. A group of millions
// would take one thread too long. So a tree is built first: each node holds the reduction of 64
// members, or of 64 nodes, if they all lie in one group. Any segment then takes at most 127 entries
// from each level, and the order of its additions depends only on where it lies.
#pragma once

#include <type_traits>

#include "indices.h"

namespace torchmask {

enum class Reduction { kSum, kMean, kMax, kMin };

constexpr int kFanOut = 64;

// The entries of one level that a segment must take itself: those before its first whole node on
// the next level, and those after its last.
struct LooseEnds {
  int64_t head_begin, tail_begin;
  int head, count;

  TM_INLINE int64_t operator[](int i) const {
    return i < head ? head_begin + i : tail_begin + (i - head);
  }
};

struct Segment {
  int64_t row;  // Of the output, or kNoRow if there is nothing to write.
  int64_t begin, end;

  TM_INLINE int64_t length() const { return end - begin; }

  // Returns the loose ends, and becomes the nodes between them on the next level, if there is one.
  TM_INLINE LooseEnds climb(bool has_next_level) {
    const Segment own = *this;
    begin = static_cast<uint64_t>(begin + kFanOut - 1) / kFanOut;
    end = static_cast<uint64_t>(end) / kFanOut;
    if (!has_next_level || begin >= end) {
      begin = end;
      return {own.begin, 0, static_cast<int>(own.length()), static_cast<int>(own.length())};
    }
    return {own.begin, end * kFanOut, static_cast<int>(begin * kFanOut - own.begin),
            static_cast<int>(own.length() - length() * kFanOut)};
  }
};

// The segments that one pass reduces. They are the nodes of a level of the tree, if there is a
// `node_span`. Otherwise they are all groups, if there are `offsets`, or else the runs of `keys`.
struct Segments {
  int64_t members;
  int64_t rows;      // Of the output.
  Integers order;    // The members, sorted by group. Those of no group come last.
  Integers keys;     // The group of each member, in that order.
  Integers ids;      // The group of each member, by member. It is needed only without `keys`.
  Integers offsets;  // Where each group starts, and where the last ends.
  int64_t node_span = 0;

  TM_INLINE int64_t count() const { return node_span || offsets.data ? rows : members; }

  TM_INLINE Segment operator[](int64_t s) const {
    if (node_span) {
      const int64_t begin = s * node_span, end = begin + node_span;
      const int64_t first = group_at(begin), last = group_at(end - 1);
      return {first == last && first != kNoRow ? s : kNoRow, begin, end};
    }
    if (offsets.data) return {s, offsets[s], offsets[s + 1]};
    const int64_t key = keys[s];
    if (key == kNoRow || (s > 0 && keys[s - 1] == key)) return {kNoRow, s, s};
    return {key, s, end_of_run(s, key)};
  }

  TM_INLINE int64_t group_of(const Segment& segment) const {
    return node_span ? group_at(segment.begin) : segment.row;
  }

 private:
  TM_INLINE int64_t group_at(int64_t k) const { return keys.data ? keys[k] : ids[order[k]]; }

  // An exponential search, since most runs are short.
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

// The arithmetic, in an accumulator F. Integers wrap around.

template <class F>
using Wrapping = std::conditional_t<std::is_integral_v<F>, uint64_t, F>;

template <class F>
TM_INLINE F plus(F a, F b) {
  return static_cast<Wrapping<F>>(a) + static_cast<Wrapping<F>>(b);
}

template <class F>
TM_INLINE F times(F a, F b) {
  return static_cast<Wrapping<F>>(a) * static_cast<Wrapping<F>>(b);
}

// NaN wins.
template <class F>
TM_INLINE F extreme(bool is_max, F a, F b) {
  return (b != b) | (is_max ? b > a : b < a) ? b : a;
}

TM_INLINE constexpr bool is_sum(Reduction reduction) {
  return reduction == Reduction::kSum || reduction == Reduction::kMean;
}

template <class F>
TM_INLINE F identity_of(Reduction reduction) {
  if (is_sum(reduction)) return 0;
  if constexpr (std::is_integral_v<F>) {
    return reduction == Reduction::kMax ? INT64_MIN : INT64_MAX;
  } else {
    return reduction == Reduction::kMax ? -HUGE_VAL : HUGE_VAL;
  }
}

// That of integers is rounded down, as in torch.
template <class F>
TM_INLINE F mean_of(F sum, int64_t count) {
  if constexpr (std::is_integral_v<F>) {
    return sum / count - (sum % count < 0);
  } else {
    return sum / static_cast<F>(count);
  }
}

// Whether a term is the maximum or minimum `result`.
template <class F>
TM_INLINE bool attains(F term, F result) {
  return term == result || (term != term && result != result);
}

}  // namespace torchmask
