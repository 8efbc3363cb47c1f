#pragma once

#include "../element.h"
#include "../message.h"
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

// A message, with the rows that it reads besides the values.
struct Message {
  message::Kind kind = message::kWeighted;
  Rows left, right;
  bool left_is_by_member = false;  // Otherwise it has a row for each group.
  // For the ties of a weighted maximum. One of the two rows is multiplied by these, and rounded as
  // the maximum was when it was stored.
  Weights tie_weights;
  bool weighs_left = false;
  const uint8_t* bits = nullptr;  // Whole bytes for each member, with column 0 in the lowest bit.
  double negative_slope = 0;

  // A member without a source sends zeros, which may tie. So it still needs its group's row.
  TM_INLINE bool compares() const {
    return kind == message::kTieMask || kind == message::kTieCount;
  }
};

// One end of each edge: a row, or kNoRow. A null list gives member j row j.
struct Ends {
  Integers rows;
  bool are_sorted = false;  // Whether the list follows the job's order, and not the members'.
};

// Member j's term is its message, whose value is weights[j, head] * values[o, sources[j], head, :].
// The term is zeros if its source is kNoRow.
struct Terms {
  Number type;
  int64_t outer, inner, heads;
  Rows values;
  Ends sources;
  Weights weights;
  Message message;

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

// The jobs below have a result for each member. All their lists of integers are equally wide.
struct EachMember {
  Terms terms;
  int64_t members;
  Integers order;  // Optional. Taking the members in this order reads one end's rows just once.
  Ends groups;
  void* output;

  bool has_wide_lists() const { return groups.rows.wide || terms.sources.rows.wide; }
};

// output[o, j, :] is member j's term. The output may be the message's `left`, if that is by member.
struct WriteTerms : EachMember {};

// A sampled dense-dense product: output[j, head] is the dot product, as an accumulator, of one head
// of member j's term with that of factors[groups[j]]. Null factors stand for ones.
struct Sddmm : EachMember {
  Rows factors;
};

// Writes the bits that make a BitMask the derivative of these terms, which are a ReluAdd's.
struct ReluMask : EachMember {};

}  // namespace torchmask::job
