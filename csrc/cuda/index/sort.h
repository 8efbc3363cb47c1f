#pragma once

#include "../run.h"

namespace torchmask::cuda {

template <class Number>
struct SortedRows {
  const Number* rows;   // Ascending. The axis's length stands for kNoRow.
  const Number* order;  // Which index named each; ascending among equal rows.
};

// Number is uint32_t or uint64_t, and holds both the axis's length and the count of indices.
template <class Number>
SortedRows<Number> sort_rows(const Indices& indices, const Queue& queue);

}  // namespace torchmask::cuda
