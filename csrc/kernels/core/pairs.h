// What an index does, element by element and at any strides: it pairs each element of the members
// with one element of a table. A gather copies one way, and a scatter the other.
#pragma once

#include "indices.h"
#include "layout.h"

namespace torchmask {

// Where a pair lies: its index, its member, and the table's element if that index were 0.
template <class Int = int64_t>
struct Offsets {
  Int index = 0, member = 0, table = 0;

  TM_INLINE void advance(Int steps, const Offsets<>& strides) {
    index += steps * Int(strides.index);
    member += steps * Int(strides.member);
    table += steps * Int(strides.table);
  }
};

struct Pairs {
  static constexpr int kMaxDims = 48;  // Enough for 2^48 elements.

  int64_t numel = 1;
  int ndim = 0;
  Divider sizes[kMaxDims];  // Innermost first.
  Offsets<> strides[kMaxDims];

  Indices indices;  // Of int32 or int64. Each gives a position on the axis.
  Layout axis;      // From a position to its offset in the table.
  void *members, *table;

  // As in Layout, but a dim is merged only if it can be for all three operands.
  [[nodiscard]] bool add_outer_dim(int64_t size, const Offsets<>& step) {
    if (size == 1) return true;
    numel *= size;
    if (ndim > 0) {
      Offsets<> next;
      next.advance(sizes[ndim - 1].value(), strides[ndim - 1]);
      if (next.index == step.index && next.member == step.member && next.table == step.table) {
        sizes[ndim - 1] = Divider(sizes[ndim - 1].value() * size);
        return true;
      }
    }
    if (ndim == kMaxDims) return false;
    sizes[ndim] = Divider(size);
    strides[ndim++] = step;
    return true;
  }

  // The greatest offset in each operand.
  Offsets<> last_offsets() const {
    Offsets<> last{0, 0, axis.last_offset()};
    for (int d = 0; d < ndim; ++d) last.advance(sizes[d].value() - 1, strides[d]);
    return last;
  }
};

}  // namespace torchmask
