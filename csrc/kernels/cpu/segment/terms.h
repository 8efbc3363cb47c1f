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

template <class F>
alignas(64) inline constexpr F kZeros[kTile] = {};

// Computes one tile of a member's term. What it returns lasts until its next call.
template <class F>
class TermMaker {
 public:
  TermMaker(const job::Terms& terms, const Columns& columns) : terms_(terms), at_(columns) {}

  // With `factors`, the message's value is first multiplied by the group's row of them.
  const F* term(int64_t member, int64_t group, int64_t source, const job::Rows& factors = {}) {
    const job::Message& m = terms_.message;
    if (source == kNoRow && !m.compares()) return kZeros<F>;
    alignas(64) F left_buffer[kTile], right_buffer[kTile];
    const F* values = row(terms_.values, source, term_);
    if (terms_.weights.data && source != kNoRow)
      values = weigh(values, terms_.weights, member, term_);
    if (factors.data) {
      const F* own = row(factors, group, left_buffer);
#pragma omp simd
      for (int c = 0; c < at_.n; ++c) term_[c] = values[c] * own[c];
      values = term_;
    }
    if (m.kind == message::kWeighted) return values;

    const F *left = row(m.left, m.left_is_by_member ? member : group, left_buffer),
            *right = row(m.right, source, right_buffer);
    if (m.tie_weights.data && source != kNoRow) {
      alignas(64) F rounded[kTile];
      const F*& weighed = m.weighs_left ? left : right;
      F* products = m.weighs_left ? left_buffer : right_buffer;
      narrow(terms_.type, weigh(weighed, m.tie_weights, member, products), at_.n, rounded, 0);
      weighed = widen(terms_.type, rounded, 0, at_.n, products);
    }
    alignas(64) uint8_t flags[kTile + 8];
    for (int c = 0; m.bits && c < at_.n;
         c += 8) {  // Such terms have one head, so a tile starts at a byte.
      const uint8_t bits = m.bits[member * terms_.mask_bytes() + (at_.first + c) / 8];
      const uint64_t spread = bits * 0x0101010101010101u & 0x8040201008040201u;
      memcpy(flags + c, &spread, 8);
    }
    message::with_message(m.kind, [&, n = at_.n, slope = F(m.negative_slope)](auto actual) {
      constexpr bool kHasBits = std::is_same_v<decltype(actual), message::BitMask>;
#pragma omp simd
      for (int c = 0; c < n; ++c)
        term_[c] =
            actual.template term<F>({values[c], left[c], right[c], kHasBits && flags[c], slope});
    });
    return term_;
  }

 private:
  const F* row(const job::Rows& rows, int64_t r, F* buffer) const {
    if (r == kNoRow || !rows.data) return kZeros<F>;
    return widen(terms_.type, rows.data, rows.start(at_.o, r) + at_.first, at_.n, buffer);
  }

  const F* weigh(const F* values, const job::Weights& weights, int64_t member, F* products) const {
    int64_t head = at_.head;
    for (int first = 0; first < at_.n; first += at_.head_width) {
      const F weight = weights.of<F>(member, head++);
#pragma omp simd
      for (int c = first; c < first + at_.head_width; ++c) products[c] = times(values[c], weight);
    }
    return products;
  }

  const job::Terms& terms_;
  const Columns at_;
  alignas(64) F term_[kTile];
};

}  // namespace torchmask::cpu
