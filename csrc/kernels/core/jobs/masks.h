#pragma once

#include "../element.h"
#include "../indices.h"
#include "../layout.h"
#include "../packed_mask.h"
#include "index.h"

namespace torchmask::job {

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
  bool adds = false;
  Number type = {};  // Of that sum.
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

}  // namespace torchmask::job
