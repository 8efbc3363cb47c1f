// Iterating over Pairs.
#pragma once

#include "prefetch.h"
#include "run.h"

namespace torchmask::cpu {

// Calls body(offsets, n) for each stretch of the innermost dim in pairs [begin, end). It counts its
// way from one to the next, since they may be too short to pay for a division.
template <class Body>
void for_each_run(const Pairs& pairs, int64_t begin, int64_t end, const Body& body) {
  int64_t place[Pairs::kMaxDims];
  Offsets<> at;
  for (int64_t d = 0, rest = begin; d < pairs.ndim; ++d) {
    const auto split = pairs.sizes[d].divide(rest);
    at.advance(place[d] = split.remainder, pairs.strides[d]);
    rest = split.quotient;
  }
  const int64_t length = pairs.sizes[0].value();
  for (int64_t skipped = place[0];; skipped = 0) {
    body(at, lesser(length - skipped, end - begin));
    if ((begin += length - skipped) >= end) return;
    if (skipped) at.advance(-skipped, pairs.strides[0]);
    for (int d = 1;; ++d) {
      at.advance(1, pairs.strides[d]);
      if (++place[d] < pairs.sizes[d].value()) break;
      at.advance(-place[d], pairs.strides[d]);
      place[d] = 0;
    }
  }
}

// Visits pairs [begin, end) in order, with `members` and `table` in place of those of `pairs`.
// Where one index serves a contiguous run of both, it calls row(member, element, n), and otherwise
// one(member, element) for each pair. The element is null if the index names no row.
template <class Member, class Element, class One, class Row>
void for_each_pair(const Pairs& pairs, int64_t begin, int64_t end, Member* members, Element* table,
                   const One& one, const Row& row) {
  // Copies, which the compiler can see that the stores leave alone.
  const Offsets<> step = pairs.strides[0];
  const Integers index{const_cast<void*>(pairs.indices.data),
                       pairs.indices.type == IndexType::kInt64};
  const int64_t count = pairs.indices.count, axis_stride = pairs.axis.strides[0];
  const uint64_t length = pairs.indices.axis.value();
  const uint64_t plain_length = pairs.axis.ndim == 1 ? length : 0;
  if (!index.data) __builtin_unreachable();

  const auto element_at = [&](int64_t j, int64_t origin) -> Element* {
    if (const uint64_t position = index[j]; __builtin_expect(position < plain_length, true))
      return table + origin + position * axis_stride;
    const int64_t position = pairs.indices.resolve(index[j]);
    return position == kNoRow ? nullptr : table + origin + pairs.axis.run(position).offset;
  };
  const bool is_far = pairs.axis.last_offset() * sizeof(Element) >= tuning::kUncachedBytes;
  const auto prefetch_for = [&](int64_t j, int64_t origin) __attribute__((always_inline)) {
    if (!is_far || j >= count) return;
    if (const uint64_t position = index[j]; position < length)
      prefetch(table, (origin + pairs.axis.run(position).offset) * sizeof(Element));
  };

  if (step.index != 0) {
    return for_each_run(pairs, begin, end, [&](Offsets<> at, int64_t n) {
      for (; n > 0; --n, at.advance(1, step)) {
        prefetch_for(at.index + tuning::kElementsAhead * step.index,
                     at.table + tuning::kElementsAhead * step.table);
        one(members + at.member, element_at(at.index, at.table));
      }
    });
  }
  for_each_run(pairs, begin, end, [&](const Offsets<>& at, int64_t n) {
    prefetch_for(at.index + tuning::kRowsAhead, at.table);
    Element* element = element_at(at.index, at.table);
    if (element && step.member == 1 && step.table == 1) return row(members + at.member, element, n);
    for (int64_t k = 0; k < n; ++k)
      one(members + at.member + k * step.member, element ? element + k * step.table : nullptr);
  });
}

}  // namespace torchmask::cpu
