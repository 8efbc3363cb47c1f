// Everything that a back end can be asked to do. A job arrives checked and shaped: its pointers are
// on the back end's device, and its outputs are not empty, and are contiguous unless they are
// Views. Each back end specialises its `run` for every job in AnyJob, and the GPU also in
// AnyGpuJob.
#pragma once

#include <variant>

#include "element.h"
#include "indices.h"
#include "layout.h"
#include "packed_mask.h"
#include "random_stream.h"

namespace torchmask::job {

// Element i of a walk is kept or dropped by the stream's element `first + positions(i)`.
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

// The sum over t, f and r of x[t, f] * kept[t, f] * scale * w[r, f] * y[t, r] is linear in each of
// x, w and y. This computes its gradient by one of them from the other two, which gives a dropout
// followed by a linear layer and both of that layer's gradients.
struct DropoutProduct {
  static constexpr int kMaxRank = 64;
  enum Factor { kX, kW, kY };

  Factor result;
  int64_t tokens, features;
  int rank;
  Real x_type, type;  // `type` is that of w, y and the bias. Neither is double.
  void *x, *w, *y;
  const void* bias;  // Added to y; may be null.
  SeededRule rule;
  float scale;
};

// Packs masks of one size into buffers that follow one another. Each keeps only the trues that no
// mask before it has.
struct Pack {
  const MaskView* masks;
  int64_t count;
  PackedMask first;
};

// ranks[j] is the number of trues before position j of `positions`. Without any positions, it is
// the number before j where the mask is true, and kNoRow where it is not.
struct Rank {
  PackedMask mask;
  Indices positions;
  int64_t* ranks;
};

// Ends in a device assertion unless the count lies in [least, most].
struct AssertCount {
  const int64_t* count;
  int64_t least, most;
};

// Copies n counts that lie `stride` apart to memory that the host can read.
struct PostCounts {
  const int64_t* counts;
  int64_t stride, n;
  int64_t* host;
};

// output[o, j] = input[o, position of the j-th true], for j < size.
struct Compress {
  int element_size;
  int64_t outer, size;
  PackedMask mask;
  View input;
  void* output;
};

// The coordinates of the first `size` trues.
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

// What stands where no value lands. A view of the output itself leaves those places as they are.
struct Background {
  View view;
  Constant constant;  // Used when there is no view.
};

// output[o, position of a source's j-th true] = its values[o, j], for j < its size. No two sources
// are true at one position.
struct Merge {
  static constexpr int kMaxSources = 8;

  struct Source {
    PackedMask mask;
    const void* values;
    int64_t size;
    bool repeats;  // One value stands for them all.
  };

  int element_size;
  int64_t outer;
  int count;
  Source sources[kMaxSources];
  Background background;
  void* output;
};

// output = (mask != invert) ? value : input. The mask holds bits, or flat bytes.
struct Fill {
  int element_size;
  int64_t numel;
  MaskView mask;
  bool invert;
  const void* value;  // Null for `constant`.
  Constant constant;
  View input, output;
};

// rows[j] = the row that index j names.
struct Resolve {
  Indices indices;
  int64_t* rows;
};

// output[o, j, :] = input[o, row j, :], or the background for kNoRow. Indices are int32 or int64.
struct Gather {
  int element_size;
  int64_t outer, inner;
  Indices indices;
  View input;
  Background background;
  void* output;
};

// The adjoint of Gather: output[o, r, :] is the sum of input[o, j, :] over the j that name row r,
// in float or better and rounded once.
struct SumRows {
  Real type;
  int64_t outer, inner;
  Indices indices;
  bool deterministic;
  const void* input;
  void* output;
};

using AnyJob = std::variant<const Dropout*, const KeepMask*, const Pack*, const Rank*,
                            const Compress*, const Positions*, const Pad*, const Merge*,
                            const Fill*, const Resolve*, const Gather*, const SumRows*>;

// Jobs that make sense only on a device that runs ahead of the host and has tensor cores.
using AnyGpuJob = std::variant<const DropoutProduct*, const AssertCount*, const PostCounts*>;

}  // namespace torchmask::job
