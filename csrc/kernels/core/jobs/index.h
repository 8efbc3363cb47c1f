#pragma once

#include "../element.h"
#include "../pairs.h"
#include "../segments.h"

namespace torchmask::job {

// What the output holds at positions that get no value. If `view` is the output itself, those
// positions are left untouched.
struct Background {
  View view;
  Constant constant;  // Used when there is no view.
};

// rows[j] = the row that index j selects, or kNoRow. Without `rows`, it only checks the indices.
struct Resolve {
  Indices indices;
  Integers rows;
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
};

// Copies each member to its element of the table, or that element to the member. A member with no
// row is skipped, or gets `fill`.
struct CopyPairs {
  Pairs pairs;
  int element_size;
  bool to_table;
  Constant fill;
};

// Reduces each member into its element of the table, with no sort: in order on the CPU, and by
// atomics on a GPU. The table has the members' type, or float for a 16-bit one. A mean is only
// summed.
struct Scatter {
  Pairs pairs;
  Number type;
  Reduction reduction;
};

}  // namespace torchmask::job
