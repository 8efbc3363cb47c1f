// Iterating over Pairs.
#pragma once

#include "../prefetch.h"
#include "../run.h"

namespace torchmask::cpu {

// Calls body(offsets, rows, n) for blocks of the two innermost dims that make up pairs [begin,
// end). It counts its way from one to the next, since they may be too small to pay for a division.
template <class Body>
void for_each_block(const Pairs& pairs, int64_t begin, int64_t end, const Body& body) {
  int64_t place[Pairs::kMaxDims];
  Offsets<> at;
  for (int64_t d = 0, rest = begin; d < pairs.ndim; ++d) {
    const auto split = pairs.sizes[d].divide(rest);
    at.advance(place[d] = split.remainder, pairs.strides[d]);
    rest = split.quotient;
  }
  const int64_t length = pairs.sizes[0].value();
  for (int64_t skipped = place[0];; skipped = 0) {
    const int64_t n = lesser(length - skipped, end - begin);
    int64_t rows = n == length && pairs.ndim > 1 ? pairs.sizes[1].value() - place[1] : 1;
    if (rows * n > end - begin) rows = (end - begin) / n;
    body(at, rows, n);
    if ((begin += rows * n) == end) return;
    at.advance(-skipped, pairs.strides[0]);
    for (int d = 1;; ++d, rows = 1) {
      at.advance(rows, pairs.strides[d]);
      if ((place[d] += rows) < pairs.sizes[d].value()) break;
      at.advance(-place[d], pairs.strides[d]);
      place[d] = 0;
    }
  }
}

// Visits pairs [begin, end), those of each element of the table in order. A Visitor has `members`
// and `table`, which stand for those of `pairs`, and three functions: one(member, element),
// row(members, elements, n) for a contiguous run of both that one index serves, and none(member)
// where the index names no row.
template <class Index, class Visitor>
class PairLoops {
 public:
  PairLoops(const Pairs& pairs, const Visitor& visitor)
      : pairs_(pairs),
        visitor_(visitor),
        index_(static_cast<const Index*>(pairs.indices.data)),
        direct_length_(pairs.axis.ndim == 1 ? pairs.indices.axis.value() : 0),
        axis_stride_(pairs.axis.strides[0]),
        is_far_(pairs.axis.last_offset() * sizeof(*visitor.table) >= tuning::kUncachedBytes) {}

  void operator()(int64_t begin, int64_t end) const {
    const Offsets<> step = pairs_.strides[0], row_step = pairs_.strides[1];
    const auto loop = step.index == 0 ? by_rows : is_far_ ? by_elements<true> : by_elements<false>;
    for_each_block(pairs_, begin, end, [&](Offsets<> at, int64_t rows, int64_t n) {
      loop(*this, at, step, row_step, rows, n);
    });
  }

 private:
  static constexpr int64_t kNowhere = -1;

  // The loops take a copy, which the compiler can see that their stores leave alone.
  template <bool kPrefetches>
  static void by_elements(const PairLoops& given, Offsets<> start, Offsets<> step,
                          Offsets<> row_step, int64_t rows, int64_t n) {
    const PairLoops self = given;
    for (; rows > 0; --rows, start.advance(1, row_step)) {
      const Index* index = self.index_ + start.index;
      auto* member = self.visitor_.members + start.member;
      auto* table = self.visitor_.table + start.table;
      for (int64_t k = 0; k < n; ++k) {
        if (const int64_t ahead = k + tuning::kElementsAhead; kPrefetches && ahead < n)
          self.prefetch_row(table + ahead * step.table, index[ahead * step.index]);
        if (const uint64_t position = index[k * step.index];
            __builtin_expect(position < self.direct_length_, true)) {
          self.visitor_.one(member[k * step.member],
                            table[k * step.table + position * self.axis_stride_]);
        } else if (const int64_t offset = offset_of(self.pairs_, position); offset != kNowhere) {
          self.visitor_.one(member[k * step.member], table[k * step.table + offset]);
        } else {
          self.visitor_.none(member[k * step.member]);
        }
      }
    }
  }

  static void by_rows(const PairLoops& given, Offsets<> at, Offsets<> step, Offsets<> row_step,
                      int64_t rows, int64_t n) {
    const PairLoops self = given;
    for (; rows > 0; --rows, at.advance(1, row_step)) {
      auto* member = self.visitor_.members + at.member;
      auto* table = self.visitor_.table + at.table;
      if (self.is_far_ && rows > tuning::kRowsAhead)
        self.prefetch_row(table + tuning::kRowsAhead * row_step.table,
                          self.index_[at.index + tuning::kRowsAhead * row_step.index]);
      const uint64_t position = self.index_[at.index];
      const int64_t offset = position < self.direct_length_ ? position * self.axis_stride_
                                                            : offset_of(self.pairs_, position);
      if (offset == kNowhere) {
        for (int64_t k = 0; k < n; ++k) self.visitor_.none(member[k * step.member]);
      } else if (step.member == 1 && step.table == 1) {
        self.visitor_.row(member, table + offset, n);
      } else {
        for (int64_t k = 0; k < n; ++k)
          self.visitor_.one(member[k * step.member], table[offset + k * step.table]);
      }
    }
  }

  __attribute__((noinline)) static int64_t offset_of(const Pairs& pairs, int64_t index) {
    const int64_t position = pairs.indices.resolve(index);
    return position == kNoRow ? kNowhere : pairs.axis.run(position).offset;
  }

  template <class Element>
  __attribute__((always_inline)) void prefetch_row(const Element* origin, uint64_t index) const {
    if (index < direct_length_) {
      prefetch(origin, index * axis_stride_ * sizeof(Element));
    } else if (index < uint64_t(pairs_.indices.axis.value())) {
      prefetch(origin, offset_of(pairs_, index) * sizeof(Element));
    }
  }

  const Pairs& pairs_;
  const Visitor visitor_;
  const Index* index_;
  const uint64_t direct_length_;  // Positions below it need neither a mode nor a Layout.
  const int64_t axis_stride_;
  const bool is_far_;
};

template <class Visitor>
void for_each_pair(const Pairs& pairs, int64_t begin, int64_t end, const Visitor& visitor) {
  pairs.indices.type == IndexType::kInt32 ? PairLoops<int32_t, Visitor>(pairs, visitor)(begin, end)
                                          : PairLoops<int64_t, Visitor>(pairs, visitor)(begin, end);
}

}  // namespace torchmask::cpu
