// What the in-place functions share.
#pragma once

#include "operator.h"

namespace torchmask {

// Checks that `target` may be changed, and says whether a kernel that reads `others` can write
// straight to it. If not, the caller copies an out-of-place result to it.
bool can_write_directly(const char* op, const Tensor& target, TensorList others);

// Call before a kernel writes to `target`, so that autograd refuses its old value.
void mark_changed(const Tensor& target);

}  // namespace torchmask
