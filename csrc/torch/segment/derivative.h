// The derivative of a reduction, for SpMM and for the scatters.
//
// A mean is a sum that is divided afterwards. So are a maximum and a minimum, as far as derivatives
// go: the sum of the terms that attain the result, divided by their number.
#pragma once

#include "../support/autograd.h"
#include "products.h"

namespace torchmask {

// What a reduction was given, and gave. A sum or a mean needs only the factors of what it derives.
struct Reduced {
  Tensor values, weights, base, result;
};

class ReductionDerivative {
 public:
  // Gives the number of terms of each group, or those in the tie mask if the edges have one.
  using Count = c10::function_ref<Tensor(const Edges&)>;

  ReductionDerivative(const Edges& edges, const SymInt& size, Combination how, ScalarType dtype,
                      bool has_base, const Reduced& at, Count count);

  // The tangents of the weights and of the base are optional.
  Tensor push_forward(const Tensor& of_values, const Tensor& of_weights,
                      const Tensor& of_base) const;

  // The gradients that are wanted, of values with this many rows, of the weights and of the base.
  Tensors pull_back(const Tensor& grad, const SymInt& rows, const SymInt& heads,
                    std::array<bool, 3> wanted) const;

 private:
  Tensor at_base(const Tensor& tensor) const;
  Tensor divided(const Tensor& tensor) const;
  // Exactly one of these two divides the members' terms.
  Tensor by_group(const Tensor& sums) const { return shares_.defined() ? sums : divided(sums); }
  Tensor by_member(const Tensor& weights) const;

  Edges edges_;
  SymInt size_;
  Tensor values_, weights_;
  Tensor base_mask_, divisor_;  // Undefined for everywhere, and for 1.
  // One over each member's divisor, for a mean in 16 bits, where a sum or a quotient of rows would
  // overflow or underflow on its way.
  Tensor shares_;
};

}  // namespace torchmask
