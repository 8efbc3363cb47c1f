#pragma once

#include "../dropout/primitives.h"

namespace torchmask {

// In all of these, a seed that is left out means that nothing is dropped, and `compute` is the
// dtype that the factors of the narrow products are rounded to.

// The sum of dropout(x)[t, f] * w[r, f] * y[t, r] is linear in each of its three factors.
enum Factor : int64_t { kX, kW, kY };

// The gradient of that sum by the factor `result`. For y it is a dropout and a linear layer, and
// for x and w that layer's gradients. `a` and `b` are the other two factors, in the order x, w, y.
extern const Operator<Tensor(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                             const OptionalTensor& seed, double p, int64_t result,
                             ScalarType compute, ScalarType dtype)>
    dropout_product;

// Returns the output, in `dtype`, and the hidden tensor, in `compute`:
//
//   hidden = dropout(input) a^T
//   output = scaling * hidden b^T + addend + input weight^T
//
// `addend` broadcasts to the output.
extern const Operator<std::tuple<Tensor, Tensor>(
    const Tensor& input, const OptionalTensor& weight, const OptionalTensor& addend,
    const Tensor& a, const Tensor& b, const OptionalTensor& seed, double p, double scaling,
    ScalarType compute, ScalarType dtype)>
    lora;

// job::DropoutProduct on real matrices of any dtypes, strides and rank. Operands and outputs that
// are not needed stay undefined. x_out and y_out are contiguous, and `addend` has x_out's shape.
struct Products {
  Tensor x, w, y;
  Tensor x_out, w_out, y_out;
  Tensor addend, bias;
  Tensor seed;
  double p = 0;
  double scaling = 1;  // Besides dropout's own.

  void run(ScalarType compute) const;
};

// With all dims but the last as one. An undefined tensor stays so.
Tensor as_matrix(const Tensor& tensor);

}  // namespace torchmask
