// Carries out a scatter on real tensors, by the strategy that suits it.
#pragma once

#include "primitives.h"

namespace torchmask {

// Reduces the slices of `members` into the rows of `base`, or of zeros, and writes `output`. That
// is contiguous, or is `base` itself at any strides. It is then unchanged if the index is bad, and
// a row that no index names is never written.
void scatter_into(const Tensor& output, const Tensor& base, const Tensor& members,
                  const Address& at, Scattering how, Caller caller);

}  // namespace torchmask
