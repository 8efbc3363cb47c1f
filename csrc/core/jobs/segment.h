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
// each term is multiplied by a slope, which is worked out from up to three operands.
struct Slopes {
  enum Kind {
    kOnes,
    // A tie mask: 1 where by_source * by_member attains the result by_group, and else 0.
    kTiesOfGroup,
    kTiesOfSource,  // The same with the two exchanged.
    kLeakyRelu,     // 1 where the sum of the operands that there are is positive.
  };

  Kind kind = kOnes;
  Rows by_group, by_source;
  Weights by_member;
  double negative_slope = 0;

  // `round` takes a product to the precision in which the result was stored.
  template <class F, class Round>
  TM_INLINE F times(F term, F of_group, F of_source, F of_member, const Round& round) const {
    if (kind == kLeakyRelu) {
      const F slope = negative_slope,
              sum = of_group + of_source + (by_member.data ? of_member : F{0});
      return term * (sum <= 0 ? slope : F{1});
    }
    const F result = kind == kTiesOfGroup ? of_group : of_source;
    return attains(round((kind == kTiesOfGroup ? of_source : of_group) * of_member), result) ? term
                                                                                             : F{0};
  }
};

// One end of each edge: a row, or kNoRow. A null list gives member j row j.
struct Ends {
  Integers rows;
  // Then they are listed in the job's order, and not by member. An SpMM with one head and no slopes
  // then has no order: its weights are listed so too.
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
  // It may exceed kFanOutBits only on a GPU, with offsets, int32 lists, float accumulators, one
  // head and no slopes. The fan-out is then kFanOut for each row that a warp takes at once.
  int fan_out_bits;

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
