// A job is a plain struct that describes one kernel launch, or a few. The operators have checked
// its arguments: its pointers are on the back end's device, and its outputs are not empty, and are
// contiguous unless they are Views. Each back end specialises `run` for every job in AnyJob, and
// the GPU also for those in AnyGpuJob.
#pragma once

#include <optional>
#include <variant>

#include "element.h"
#include "indices.h"
#include "last_of_each.h"
#include "layout.h"
#include "packed_mask.h"
#include "pairs.h"
#include "random_stream.h"
#include "segments.h"

namespace torchmask::job {

// Which random numbers a dropout uses. Element i uses random number `first + positions(i)`.
struct Draws {
  SeededRule rule;
  Layout positions;
  int64_t first;
};

// output = (input + bias) * (kept ? scale : 0) + (kept ? shift_kept : shift_dropped) + residual.
// The bias and the residual have the output's type. The types are equal, or one is float and the
// other a 16-bit one.
struct Dropout {
  int64_t numel;
  Draws draws;
  Real input_type, output_type;
  View input, bias, residual, output;
  double scale, shift_kept, shift_dropped;
};

struct KeepMask {
  int64_t numel;
  Draws draws;
  uint8_t* output;
};

// The products of a dropout that feeds a narrow linear layer. With x of shape [tokens, features], w
// of [rank, features] and y of [tokens, rank], it computes any of these, in one pass if it can:
//
//   y_out = scale * drop(x) w^T + bias     the layer's output
//   x_out = scale * drop(y w) + addend     the gradient of x, if y is that of the output
//   w_out = scale * y^T drop(x)            the gradient of w
//
// drop() multiplies by the keep bits. Operands and outputs that are not needed are null. x_out is
// never computed with y_out, and has an addend only if it is the sole output and nothing is
// dropped.
struct DropoutProduct {
  static constexpr int kMaxRank = 64;

  // Either float or of `type`, and with any strides, so that an adapter is used as it is stored.
  struct Weight {
    void* data;
    Real type;
    int64_t rank_stride, feature_stride;
  };

  int64_t tokens, features;
  int rank;
  Real x_type;  // Of x, x_out and the addend. It equals `type`, or one of the two is float.
  Real type;    // Of y, y_out and the bias. x and w are rounded to it. It is not double.
  const void *x, *y;
  Weight w;
  void *x_out, *y_out;
  Weight w_out;
  const void *bias, *addend;
  int64_t addend_stride;  // `features`, or 0 if one row is broadcast.
  SeededRule rule;
  float scale;
};

// Packs `count` masks of one size into consecutive buffers. Buffer k gets mask k, minus the masks
// before it.
struct Pack {
  const MaskView* masks;
  int64_t count;
  PackedMask first;
};

// output[j] is the number of true elements before the j-th of `positions`. If there are no
// positions, it is the number before j where mask[j] is true, and kNoRow where it is false.
struct CountBefore {
  PackedMask mask;
  Indices positions;
  int64_t* output;
};

// Ends in a device assertion unless the count lies in [least, most].
struct AssertCount {
  const int64_t* count;
  int64_t least, most;
};

// Copies n counts that lie `stride` apart, or zeros if they are null, to memory that the host can
// read.
struct PostCounts {
  const int64_t* counts;
  int64_t stride, n;
  int64_t* host;
};

// Stream compaction: output[o, j] = input[o, position of the j-th true], for j < size.
struct Compress {
  int element_size;
  int64_t outer, size;
  PackedMask mask;
  View input;
  void* output;
};

// Writes the coordinates of the first `size` true elements.
struct Positions {
  static constexpr int kMaxDims = 64;

  PackedMask mask;
  int64_t size;
  int dims;
  Divider shape[kMaxDims];
  int64_t* output;
  int64_t row_stride, dim_stride;
};

// Fills output[o, *count :, :] of an [outer, size, inner] tensor.
struct Pad {
  int element_size;
  int64_t outer, size, inner;
  const int64_t* count;
  Constant constant;
  void* output;
};

// What the output holds at positions that get no value. If `view` is the output itself, those
// positions are left untouched.
struct Background {
  View view;
  Constant constant;  // Used when there is no view.
};

// The inverse of Compress: output[o, position of a source's j-th true] = its values[o, j], for j <
// its size. No two sources are true at the same position.
struct Merge {
  static constexpr int kMaxSources = 8;

  struct Source {
    PackedMask mask;
    const void* values;
    int64_t size;
    bool repeats;  // `values` is a single element that is broadcast.
  };

  int element_size;
  int64_t outer;
  int count;
  Source sources[kMaxSources];
  Background background;
  void* output;
  // If set, the values of the only source are added to the background, which is contiguous.
  std::optional<Number> adds = std::nullopt;
};

// output = (mask != invert) ? value : input. The mask holds bits, or flat bytes. If the input is
// the output, only the trues are written, and `invert` is not set.
struct Fill {
  int element_size;
  int64_t numel;
  MaskView mask;
  bool invert;
  const void* value;  // Null for `constant`.
  Constant constant;
  View input, output;
};

// rows[j] = the row that index j selects, or kNoRow. Without `rows`, it only checks the indices.
struct Resolve {
  Indices indices;
  Integers rows;
};

// Sets `*found` if an id is less than the one before it. kNoRow counts as the greatest. There are
// two ids or more.
struct FindDescent {
  int64_t members;
  Integers ids;
  int64_t* found;

  template <class Unsigned>
  TM_INLINE bool falls_after(int64_t j) const {
    return static_cast<const Unsigned*>(ids.data)[j] >
           static_cast<const Unsigned*>(ids.data)[j + 1];
  }
};

// output[j] = ids[j], or kNoRow if a later member has the same id. The slots are scratch.
struct KeepLast {
  LastOfEach table;
  Integers output;
  Integers last = {};  // Optional: the last member with the same id as member j, or kNoRow.

  TM_INLINE void write(int64_t member) const {
    const int64_t found = table.last_like(member);
    output.set(member, found == member ? table.ids[member] : kNoRow);
    if (last.data) last.set(member, found);
  }
};

// output[o, j, :] = input[o, row j, :], or the background for kNoRow. Indices are int32 or int64.
// They may be aligned only if the input is flat and its rows are wide.
struct Gather {
  static constexpr int kWideRowBytes = 1024;

  int element_size;
  int64_t outer, inner;
  Indices indices;
  View input;
  Background background;
  void* output;
  Integers order = {};  // Copying the rows in this order, which is optional, reads each just once.
};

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

// One number for each member, of the accumulator's type. Null stands for ones.
struct Weights {
  const void* data = nullptr;
  int64_t stride = 0;

  template <class F>
  TM_INLINE F of(int64_t member) const {
    return data ? static_cast<const F*>(data)[member * stride] : F{1};
  }
};

// What the derivatives of a maximum or a minimum need: it passes only the elements of those terms
// that attained the result. One of its two tensors is that result, and the other the values that
// went into it, times `weights`. A null `by_group` passes everything.
struct Gate {
  Rows by_group, by_source;
  Weights weights;
  bool result_is_by_group;
};

// Member j's term is weights[j] * values[o, sources[j], :], or zeros if its source is kNoRow.
struct Terms {
  Number type;
  int64_t outer, inner;
  Rows values;
  Integers sources;
  Weights weights;
  Gate gate;
  bool counts_ties;  // Then there are no values, and an element that passes the gate is 1.
};

// output[o, row, :] reduces the terms of a segment, and is rounded once. For an empty segment it is
// the base, or zeros. All lists of integers are equally wide.
struct Reduce {
  Terms terms;
  Reduction reduction;
  Segments segments;
  // The lowest levels of the tree, one after another, each as [outer, nodes, inner] accumulators.
  const void* tree;
  int levels;
  const void* base;  // Optional. It is contiguous, and may be the output.
  bool includes_base;
  void* output;
  bool writes_accumulators;  // In place of elements of the terms' type.
  // It may exceed kFanOutBits only on a GPU, with offsets, int32 lists, float accumulators and no
  // gate. The fan-out is then kFanOut for each row that a warp takes at once.
  int fan_out_bits;

  int64_t row_bytes() const {
    return terms.inner * (writes_accumulators ? accumulator_size(terms.type) : size_of(terms.type));
  }
};

// output[o, j, :] is member j's term. With `factors`, output[o, j, part] is instead the dot product
// of one part of that term with factors[o, ids[j], :], as an accumulator.
struct ListTerms {
  static constexpr int64_t kPartWidth = 1 << 14;

  Terms terms;
  int64_t members;
  Integers order;  // As in Gather.
  Integers ids;
  Rows factors;
  void* output;

  TM_INLINE int64_t parts() const { return ceil_div(terms.inner, kPartWidth); }
};

// Copies each member to its element of the table, or that element to the member. A member with no
// row is skipped, or gets `fill`.
struct CopyPairs {
  Pairs pairs;
  int element_size;
  bool to_table;
  Constant fill;
};

// Folds each member into its element of the table, with no sort: in order on the CPU, and by
// atomics on a GPU. The table has the members' type, or float for a 16-bit one. A mean is only
// summed.
struct FoldPairs {
  Pairs pairs;
  Number type;
  Reduction reduction;
};

// Folds a table of partial results, as FoldPairs made it, into `output`. An element whose partial
// result still has the bits of the identity got no term, and is not written.
struct FoldPartials {
  Number type;  // Of the output.
  Reduction reduction;
  int64_t numel;
  const void* partials;
  Constant identity;
  View output;
};

// FoldPairs for a contiguous [outer, length, inner] table and members of a type that is reduced in
// float, in a fixed order. The table gets the results, with the base as in Reduce.
struct FoldTiles {
  static constexpr int kWords = 2048;  // For the accumulators and counts of one tile.

  Pairs pairs;
  Number type;
  Reduction reduction;
  const void* base;
  bool includes_base;
  bool in_place;  // Then an element that gets no term is not written.
  int64_t outer, count, inner;
  int length;
  int height, width;  // A tile is [height, length, width].
  int64_t tiles;

  TM_INLINE bool keeps_counts() const {
    return reduction == Reduction::kMean || !includes_base || in_place;
  }
  TM_INLINE int slots() const { return height * length * width; }
};

// Scales down each of these distinct rows of a matrix whose norm of this order exceeds the limit.
struct LimitNorms {
  Real type;
  bool is_complex;
  void* table;
  int64_t width, row_stride, column_stride;  // Strides count real numbers.
  int64_t count;
  Integers ids;
  double limit, order;
};

using AnyJob =
    std::variant<const Dropout*, const KeepMask*, const Pack*, const CountBefore*, const Compress*,
                 const Positions*, const Pad*, const Merge*, const Fill*, const Resolve*,
                 const FindDescent*, const KeepLast*, const Gather*, const Sort*,
                 const FindOffsets*, const FindIds*, const Reduce*, const ListTerms*,
                 const CopyPairs*, const FoldPairs*, const FoldPartials*, const LimitNorms*>;

// Jobs that only a GPU has, because they need tensor cores or warps, or serve asynchronous
// execution.
using AnyGpuJob =
    std::variant<const DropoutProduct*, const FoldTiles*, const AssertCount*, const PostCounts*>;

}  // namespace torchmask::job
