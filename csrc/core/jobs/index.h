#pragma once

#include "../element.h"
#include "../last_of_each.h"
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

// Merges a table of partial results, as Scatter made it, into `output`. An element whose partial
// result still has the bits of the identity got no term, and is not written.
struct MergePartials {
  Number type;  // Of the output.
  Reduction reduction;
  int64_t numel;
  const void* partials;
  Constant identity;
  View output;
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

}  // namespace torchmask::job
