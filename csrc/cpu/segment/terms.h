// The terms of SpMM and SDDMM, a tile of one head's columns at a time.
#pragma once

#include "../numbers.h"

namespace torchmask::cpu {

// Columns [first, first + n) of outer row `o`, which lie in one head.
struct Columns {
  int64_t o, head, first;
  int n;
};

template <class Body>
void for_each_tile_of_a_head(const job::Terms& terms, int64_t o, const Body& body) {
  const int64_t width = terms.head_width();
  for (int64_t head = 0; head < terms.heads; ++head) {
    for (int64_t done = 0; done < width; done += kTile)
      body(Columns{o, head, head * width + done, overlap(done, kTile, width)});
  }
}

// What it returns lasts until its next call.
template <class F>
class TermMaker {
 public:
  TermMaker(const job::Terms& terms, const Columns& columns) : terms_(terms), at_(columns) {}

  const F* term(int64_t member, int64_t group, int64_t source) {
    const F* values = row(terms_.values, source, term_);
    if (terms_.weights.data && source != kNoRow) {
      const F weight = terms_.weights.of<F>(member, at_.head);
      for (int c = 0; c < at_.n; ++c) term_[c] = times(values[c], weight);
      values = term_;
    }
    if (terms_.counts_ties) std::fill_n(term_, at_.n, 1);
    return sloped(values, member, group, source);
  }

  // Zeros for kNoRow.
  const F* row(const job::Rows& rows, int64_t r, F* buffer) const {
    if (r != kNoRow && rows.data)
      return widen(terms_.type, rows.data, rows.start(at_.o, r) + at_.first, at_.n, buffer);
    std::fill_n(buffer, at_.n, 0);
    return buffer;
  }

  const F* sloped(const F* values, int64_t member, int64_t group, int64_t source) {
    return terms_.slopes.kind ? apply_slopes(values, member, group, source) : values;
  }

 private:
  __attribute__((noinline)) const F* apply_slopes(const F* values, int64_t member, int64_t group,
                                                  int64_t source) {
    const job::Slopes slopes = terms_.slopes;
    alignas(64) F group_buffer[kTile], source_buffer[kTile], rounded[kTile];
    const F *of_group = row(slopes.by_group, group, group_buffer),
            *of_source = row(slopes.by_source, source, source_buffer);
    F of_member = source == kNoRow ? 1 : slopes.by_member.of<F>(member, at_.head);
    if (slopes.kind != slopes.kLeakyRelu && of_member != 1) {  // Round all the products at once.
      const bool is_source = slopes.kind == slopes.kTiesOfGroup;
      const F*& factor = is_source ? of_source : of_group;
      F* products = is_source ? source_buffer : group_buffer;
      for (int c = 0; c < at_.n; ++c) products[c] = times(factor[c], of_member);
      narrow(terms_.type, products, at_.n, rounded, 0);
      factor = widen(terms_.type, rounded, 0, at_.n, products), of_member = 1;
    }
    // Each kind gets a loop of its own, which then has no branch and vectorises.
    const auto apply = [&](job::Slopes::Kind kind) __attribute__((always_inline)) {
      job::Slopes own = slopes;
      own.kind = kind;
#pragma omp simd
      for (int c = 0; c < at_.n; ++c)
        term_[c] =
            own.times(values[c], of_group[c], of_source[c], of_member, [](F x) { return x; });
    };
    slopes.kind == slopes.kLeakyRelu     ? apply(slopes.kLeakyRelu)
    : slopes.kind == slopes.kTiesOfGroup ? apply(slopes.kTiesOfGroup)
                                         : apply(slopes.kTiesOfSource);
    return term_;
  }

  const job::Terms& terms_;
  const Columns at_;
  alignas(64) F term_[kTile];
};

}  // namespace torchmask::cpu
