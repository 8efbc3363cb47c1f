// A reduction by a user's index, on real tensors: with a sort, or without where that is faster.
#pragma once

#include "terms.h"

namespace torchmask {

// Whether the rows are so narrow that sorting their indices costs more than reducing them.
bool are_narrow(const Tensor& table, const SymInt& row_elements);

// Reduces the slices of `members` into the rows of `base`, or of zeros, and writes `output`. That
// is contiguous, or is `base` itself at any strides. It is then unchanged if the index is bad, and
// a row that no index names is never written. `sort` is optional, and says that the index is ids.
struct ReduceInto {
  const Tensor &output, &base, &members;
  const Address& at;
  Reduction reduction = Reduction::kSum;
  bool includes_base = true, deterministic = false;
  Tensor sort = {};

  void run(bool check, std::string_view op) const;
};

}  // namespace torchmask
