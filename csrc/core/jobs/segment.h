#pragma once

#include "../element.h"
#include "../segments.h"

namespace torchmask::job {

// A stable sort of members by their ids, which lie in [0, size) or are kNoRow. Those come last. The
// three lists are equally wide.
struct Sort {
  int64_t members, size;
  Integers ids;
  Integers keys, order;  // The sorted ids, and whose each is.
};

// offsets[g] is the number of sorted keys below g, for g in [0, size].
struct FindOffsets {
  int64_t members, size;
  Integers keys, offsets;
};

// The inverse of FindOffsets. It also copies the offsets, and checks that they rise from 0 to at
// most `members`. If they do not, it sets `*fault`, or without one ends in a device assertion.
struct FindIds {
  int64_t members, size;
  Integers given, offsets, ids;
  int64_t* fault;

  TM_INLINE void copy_offset(int64_t g) const {
    const int64_t offset = given[g];
    offsets.set(g, offset);
    if (g == 0 ? offset == 0 : offset >= given[g - 1] && offset <= members) return;
    assert(fault && "torchmask: offsets must rise from 0 to at most the number of members");
    if (fault) *static_cast<volatile int64_t*>(fault) = 1;
  }

  TM_INLINE int64_t id_of(int64_t member) const {
    const int64_t g = count_below(given, size + 1, member + 1) - 1;
    return g == size ? kNoRow : g;
  }
};

// An [outer, n, inner] tensor whose last dim is contiguous. Strides count elements.
struct Rows {
  const void* data = nullptr;
  int64_t outer_stride = 0, row_stride = 0;

  TM_INLINE int64_t start(int64_t o, int64_t row) const {
    return o * outer_stride + row * row_stride;
  }
};

// A number for each member and head, of the accumulator's type. Null stands for ones.
struct Weights {
  const void* data = nullptr;
  int64_t member_stride = 0, head_stride = 0;

  template <class F>
  TM_INLINE F of(int64_t member, int64_t head) const {
    return data ? static_cast<const F*>(data)[member * member_stride + head * head_stride] : F{1};
  }
};

// A maximum and a ReLU are piecewise linear. So their derivatives are sums in which each element of
// each term is multiplied by a slope, which is worked out from two more rows, or read from a mask.
struct Slopes {
  enum Kind {
    kOnes,
    kTiesOfGroup,   // A tie mask: 1 where right * weights attains the result `left`, and else 0.
    kTiesOfSource,  // The same with `left` and `right` exchanged.
    kLeakyRelu,     // 1 where left + right is positive, and else `negative_slope`.
    kBits,          // 1 where the member's bit is set, and else 0.
    kFactors,       // `left` itself.
    kRelu,          // No slope: the term is relu(left + right), and there are no values.
  };

  Kind kind = kOnes;
  Rows left, right;  // By group or by member, and by source.
  bool left_is_by_member = false;
  Weights weights;
  // A row of whole bytes for each member, in which column 0 is the lowest bit.
  const uint8_t* bits = nullptr;
  double negative_slope = 0;

  TM_INLINE bool are_ties() const { return kind == kTiesOfGroup || kind == kTiesOfSource; }

  // Calls `body` with the kind as a constant, so that a loop over elements there has no branch.
  template <class Body>
  TM_INLINE void with_kind(const Body& body) const {
    switch (kind) {
      case kTiesOfGroup:
        return body(std::integral_constant<Kind, kTiesOfGroup>{});
      case kTiesOfSource:
        return body(std::integral_constant<Kind, kTiesOfSource>{});
      case kLeakyRelu:
        return body(std::integral_constant<Kind, kLeakyRelu>{});
      case kBits:
        return body(std::integral_constant<Kind, kBits>{});
      case kFactors:
        return body(std::integral_constant<Kind, kFactors>{});
      default:
        return body(std::integral_constant<Kind, kRelu>{});
    }
  }

  // `weigh` multiplies by the weight, and rounds as the result was when it was stored.
  template <Kind kKind, class F, class Weigh>
  TM_INLINE F times(F term, F of_left, F of_right, bool bit, const Weigh& weigh) const {
    const F sum = of_left + of_right;
    if (kKind == kTiesOfGroup) return attains(weigh(of_right), of_left) ? term : F{0};
    if (kKind == kTiesOfSource) return attains(weigh(of_left), of_right) ? term : F{0};
    if (kKind == kLeakyRelu) return term * (sum <= 0 ? static_cast<F>(negative_slope) : F{1});
    if (kKind == kBits) return bit ? term : F{0};
    if (kKind == kFactors) return term * of_left;
    return sum <= 0 ? F{0} : sum;
  }
};

// One end of each edge: a row, or kNoRow. A null list gives member j row j.
struct Ends {
  Integers rows;
  // Then they are listed in the job's order, and not by member. An SpMM that needs nothing else by
  // member then has no order: its weights are listed so too.
  bool are_sorted = false;
};

// Member j's term is weights[j, head] * values[o, sources[j], head, :], times its slopes. It is
// zeros if its source is kNoRow.
struct Terms {
  Number type;
  int64_t outer, inner, heads;
  Rows values;
  Ends sources;
  Weights weights;
  Slopes slopes;
  bool counts_ties;  // Then there are no values, and each element is its slope.

  TM_INLINE int64_t head_width() const { return inner / heads; }
  TM_INLINE int64_t mask_bytes() const { return ceil_div(inner, 8); }
};

// A sparse-dense product: output[o, row, :] reduces the terms of a segment, and is rounded once.
// For an empty segment it is the base, or zeros. All lists of integers are equally wide.
struct Spmm {
  Terms terms;
  Reduction reduction;
  Segments segments;
  // The lowest levels of the tree, one after another, each as [outer, blocks, inner] accumulators.
  const void* tree;
  int levels;
  const void* base;  // Optional. It is contiguous, and may be the output.
  bool includes_base;
  void* output;
  bool writes_accumulators;  // In place of elements of the terms' type.
  int64_t row_bytes() const {
    return terms.inner * (writes_accumulators ? accumulator_size(terms.type) : size_of(terms.type));
  }
};

// A result for each member. All lists of integers are equally wide.
struct Sddmm {
  enum Form {
    kTerms,  // output[o, j, :] is member j's term.
    // output[j, head, part] is the dot product, as an accumulator, of one part of one head of that
    // term with the same part of factors[groups[j]].
    kDot,
    kAdditive,  // The same, with the sum of the slopes' two rows for the factors.
  };
  static constexpr int64_t kPartWidth = 1 << 14;

  Form form;
  Terms terms;
  int64_t members;
  Integers order;  // Optional. Taking the members in this order reads one end's rows just once.
  Ends groups;
  Rows factors;
  void* output;

  TM_INLINE int64_t parts() const { return ceil_div(terms.head_width(), kPartWidth); }
  bool has_wide_lists() const { return groups.rows.wide || terms.sources.rows.wide; }
};

// The bits that are the slopes of terms of the kind kRelu, which have one outer row.
struct ReluMask {
  Terms terms;
  int64_t members;
  uint8_t* bits;
};

// The two elementwise steps of a softmax, on contiguous floats or doubles. With x = input[j, c] and
// y = by_group[groups[j], c], output[j, c] is exp(x - y) or x / y. A member of no group gets 0.
struct SoftmaxStep {
  Number type;
  bool divides;
  int64_t members, inner;
  Integers groups;
  const void *input, *by_group;
  void* output;
};

}  // namespace torchmask::job
