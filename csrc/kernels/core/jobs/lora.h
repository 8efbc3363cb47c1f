#pragma once

#include "../element.h"
#include "../random_stream.h"

namespace torchmask::job {

// The products of a dropout that feeds a narrow linear layer. With x of shape [tokens, features], w
// of [rank, features] and y of [tokens, rank], it computes any of these, in one pass if it can:
//
//   y_out = scale * drop(x) w^T + bias     the layer's output
//   x_out = scale * drop(y w) + addend     the gradient of x, if y is that of the output
//   w_out = scale * y^T drop(x)            the gradient of w
//
// drop() multiplies by the keep bits. Operands and outputs that are not needed are null. x_out is
// never computed with y_out, and has an addend only if it is the sole output and nothing is
// dropped. `features` is a multiple of 8, and all but the weights are aligned to 16 bytes.
struct DropoutProduct {
  static constexpr int kMaxRank = 64;

  // Either float or of `type`, and with any strides, so that an adapter is used as it is stored.
  struct Weight {
    void* data;
    Number type;
    int64_t rank_stride, feature_stride;
  };

  int64_t tokens, features;
  int rank;
  Number x_type;  // Of x, x_out and the addend. It equals `type`, or one of the two is float.
  Number type;    // Of y, y_out and the bias. x and w are rounded to it. It is not double.
  const void *x, *y;
  Weight w;
  void *x_out, *y_out;
  Weight w_out;
  const void *bias, *addend;
  int64_t addend_stride;  // `features`, or 0 if one row is broadcast.
  SeededRule rule;
  float scale;
};

}  // namespace torchmask::job
