// The terms of SpMM and SDDMM, a tile of columns at a time.
#pragma once

#include "../numbers.h"
#include "../prefetch.h"

namespace torchmask::cpu {

// Columns [first, first + n) of outer row `o`: whole heads from `head` on, or a part of that one.
struct Columns {
  int64_t o, head, first;
  int n, head_width;  // The second is `n` for a part.
};

// Cuts a row into tiles. Make it once: its divisions take as long as a short row's arithmetic.
class Tiling {
 public:
  Tiling(const job::Terms& terms, bool joins_heads)
      : heads_(terms.heads),
        width_(terms.head_width()),
        step_(joins_heads && width_ > 0 && width_ < kTile ? kTile / width_ : 1) {}

  int64_t head_width() const { return width_; }

  template <class Body>
  void for_each(int64_t o, const Body& body) const {
    for (int64_t head = 0; head < heads_; head += step_) {
      for (int64_t done = 0; done < width_; done += kTile) {
        const int part = overlap(done, kTile, width_);
        body(Columns{o, head, head * width_ + done, part * overlap(head, step_, heads_), part});
      }
    }
  }

 private:
  const int64_t heads_, width_, step_;
};

__attribute__((always_inline)) inline void prefetch_row(const job::Rows& rows,
                                                        const job::Terms& terms, int64_t o,
                                                        int64_t row) {
  const int size = size_of(terms.type);
  const int64_t bytes =
      rows.data && row != kNoRow ? lesser(terms.inner * size, tuning::kRowStartBytes) : 0;
  for (int byte = 0; byte < bytes; byte += kCacheLine)
    prefetch(rows.data, rows.start(o, row) * size + byte);
}

// What it returns lasts until its next call.
template <class F>
class TermMaker {
 public:
  TermMaker(const job::Terms& terms, const Columns& columns) : terms_(terms), at_(columns) {}

  const F* term(int64_t member, int64_t group, int64_t source) {
    const F* values = row(terms_.values, source, term_);
    if (terms_.weights.data && source != kNoRow)
      values = weigh(values, terms_.weights, member, term_);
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
  const F* weigh(const F* values, const job::Weights& weights, int64_t member, F* products) const {
    int64_t head = at_.head;
    for (int first = 0; first < at_.n; first += at_.head_width) {
      const F weight = weights.of<F>(member, head++);
#pragma omp simd
      for (int c = first; c < first + at_.head_width; ++c) products[c] = times(values[c], weight);
    }
    return products;
  }

  __attribute__((noinline)) const F* apply_slopes(const F* values, int64_t member, int64_t group,
                                                  int64_t source) {
    const job::Slopes slopes = terms_.slopes;
    alignas(64) F left_buffer[kTile], right_buffer[kTile], rounded[kTile];
    // The zeros of a member without a source can tie too.
    const bool reads_left = source != kNoRow || slopes.are_ties();
    const int64_t left_row = slopes.left_is_by_member ? member : group;
    const F *left = row(slopes.left, reads_left ? left_row : kNoRow, left_buffer),
            *right = row(slopes.right, source, right_buffer);
    if (slopes.weights.data && source != kNoRow) {  // Round all the products at once.
      const bool is_right = slopes.kind == slopes.kTiesOfGroup;
      const F*& factor = is_right ? right : left;
      F* products = is_right ? right_buffer : left_buffer;
      narrow(terms_.type, weigh(factor, slopes.weights, member, products), at_.n, rounded, 0);
      factor = widen(terms_.type, rounded, 0, at_.n, products);
    }
    alignas(64) uint8_t flags[kTile + 8];
    if (slopes.bits) {  // Such terms have one head, so a tile starts at a byte.
      const uint8_t* bits = slopes.bits + member * terms_.mask_bytes() + at_.first / 8;
      for (int c = 0; c < at_.n; c += 8) {
        const uint64_t spread = bits[c / 8] * 0x0101010101010101u & 0x8040201008040201u;
        memcpy(flags + c, &spread, 8);
      }
    }
    slopes.with_kind([&](auto kind) {
#pragma omp simd
      for (int c = 0; c < at_.n; ++c) {
        const bool bit = kind == job::Slopes::kBits && flags[c];
        term_[c] = slopes.times<decltype(kind)::value>(values[c], left[c], right[c], bit,
                                                       [](F x) { return x; });
      }
    });
    return term_;
  }

  const job::Terms& terms_;
  const Columns at_;
  alignas(64) F term_[kTile];
};

}  // namespace torchmask::cpu
