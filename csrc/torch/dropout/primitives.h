#pragma once

#include "../support/checks.h"
#include "../support/memory.h"
#include "../support/shapes.h"
#include "../support/views.h"

namespace torchmask {

// What a dropout does, apart from its seed. The fields are those of job::Dropout and job::Draws.
struct DropoutPlan {
  double p, scale, shift_kept, shift_dropped;
  ShapeVector stream_strides;
  SymInt first;

  // Shifts of -0.0 change nothing, not even the sign of a zero.
  static DropoutPlan standard(double p, ShapeVector stream_strides, SymInt first = 0) {
    return {p, p < 1 ? 1 / (1 - p) : 0, -0.0, -0.0, std::move(stream_strides), std::move(first)};
  }
};

// The tensors have one shape. The bias and the residual, which may be undefined, have `dtype`.
// `seed` is a 0-dim int64 tensor on the CPU or with the input.
Tensor apply_dropout(const Tensor& input, const Tensor& bias, const Tensor& residual,
                     const Tensor& seed, const DropoutPlan& plan, ScalarType dtype);

// For a target that prepare_to_write has accepted.
void apply_dropout_in_place(const Tensor& target, const Tensor& seed, const DropoutPlan& plan);

// With an undefined seed, the rule keeps every element.
SeededRule rule_of(const Tensor& seed, double p);

// Whether one kernel can read one of these types and write the other.
bool is_kernel_pair(ScalarType a, ScalarType b);

}  // namespace torchmask
