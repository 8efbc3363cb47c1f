#pragma once

#include "../dropout/primitives.h"

namespace torchmask {

// job::DropoutProduct on tensors, for any rank. `a` and `b` are the two factors other than
// `result`, in the order x, w, y. They are cast to `compute`, and the result to `dtype`.
extern const Operator<Tensor(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                             const Tensor& seed, double p, int64_t result, ScalarType compute,
                             ScalarType dtype)>
    dropout_product;

}  // namespace torchmask
