#pragma once

#include "run.h"

namespace torchmask::cuda {

struct SortedRows {
  const uint64_t* rows;  // Ascending. The axis's length stands for kNoRow.
  const int64_t* order;  // Which index named each; ascending among equal rows.
};

SortedRows sort_rows(const Indices& indices, const Queue& queue);

}  // namespace torchmask::cuda
