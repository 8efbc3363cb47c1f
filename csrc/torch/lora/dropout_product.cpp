// The primitive behind dropout_linear, which is its own derivative.
#include "../support/autograd.h"
#include "primitives.h"

namespace torchmask {

const decltype(dropout_product) dropout_product("_dropout_product");

namespace {

using Factors = std::array<Tensor, 3>;  // Indexed by Factor.

// The places of the two factors other than `result`.
int first_other(int result) { return result == kX ? kW : kX; }
int second_other(int result) { return result == kY ? kW : kY; }

Factors factors_of(const Tensor& a, const Tensor& b, int result, const Tensor& in_its_place) {
  Factors factors;
  factors[first_other(result)] = a;
  factors[second_other(result)] = b;
  factors[result] = in_its_place;
  return factors;
}

Tensor product_kernel(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                      const OptionalTensor& seed, double p, int64_t result, ScalarType compute,
                      ScalarType dtype) {
  const ShapeVector shape = result == kW ? ShapeVector{b.sym_size(-1), a.sym_size(-1)}
                            : result == kX
                                ? replace_dims(b.sym_sizes(), b.dim() - 1, 1, a.sym_size(1))
                                : replace_dims(a.sym_sizes(), a.dim() - 1, 1, b.sym_size(0));
  Tensor output = allocate(shape, a.options().dtype(dtype));
  if (output.is_meta()) return output;
  const Factors in = factors_of(as_matrix(a), as_matrix(b), result, {});
  const Factors out = factors_of({}, {}, result, as_matrix(output));
  Products{in[kX],
           in[kW],
           in[kY],
           out[kX],
           out[kW],
           out[kY],
           {},
           bias.value_or(Tensor()),
           seed.value_or(Tensor()),
           p}
      .run(compute);
  return output;
}

bool needs_no_derivative(const Factors& factors, const Tensor& seed) {
  return !requires_grad(factors) && !factors[kX].is_meta() &&
         (!seed.defined() || holds_its_values(seed)) &&
         std::all_of(factors.begin(), factors.end(), holds_its_values);
}

// By x and by w, in one pass that makes the mask once.
std::pair<Tensor, Tensor> both_gradients(const Factors& factors, const Tensor& seed, double p,
                                         ScalarType compute) {
  const at::AutoDispatchBelowADInplaceOrView below;
  const auto& [x, w, y] = factors;
  const Tensor x_grad = allocate(x.sym_sizes(), x.options()),
               w_grad = allocate(w.sym_sizes(), w.options());
  Products{as_matrix(x), w, as_matrix(y), as_matrix(x_grad), w_grad, {}, {}, {}, seed, p}.run(
      compute);
  return {x_grad, w_grad};
}

// The gradient by either factor is the same product, with the result's gradient in its place.
Tensor product_autograd(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                        const OptionalTensor& seed, double p, int64_t result, ScalarType compute,
                        ScalarType dtype) {
  const std::array<ScalarType, 2> dtypes{a.scalar_type(), b.scalar_type()};
  return differentiable(
      "DropoutProduct", {a, b, bias.value_or(Tensor())},
      TensorList{b.requires_grad() ? a : Tensor(), a.requires_grad() ? b : Tensor(),
                 seed.value_or(Tensor())},
      [&] { return dropout_product(a, b, bias, seed, p, result, compute, dtype); },
      [&](const Tensors& t) {
        return dropout_product(t[0], b._fw_primal(0), if_defined(t[2]), seed, p, result, compute,
                               dtype)
            .add(dropout_product(a._fw_primal(0), t[1], {}, seed, p, result, compute, dtype));
      },
      [=](const Gradient& g) -> Tensors {
        const Factors factors = factors_of(g.saved[0], g.saved[1], result, g.of_result());
        if (result == kY && g.wanted[0] && g.wanted[1] &&
            needs_no_derivative(factors, g.saved[2])) {
          auto [x_grad, w_grad] = both_gradients(factors, g.saved[2], p, compute);
          return {x_grad, w_grad, g.wanted[2] ? g.of_result() : Tensor()};
        }
        const auto by = [&](int input, int factor) {
          if (!g.wanted[input]) return Tensor();
          return dropout_product(factors[first_other(factor)], factors[second_other(factor)], {},
                                 if_defined(g.saved[2]), p, factor, compute, dtypes[input]);
        };
        return {by(0, first_other(result)), by(1, second_other(result)),
                g.wanted[2] ? g.of_result() : Tensor()};
      });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_dropout_product(Tensor a, Tensor b, Tensor? bias, Tensor? seed, float p, "
                   "int result, ScalarType compute, ScalarType dtype) -> Tensor",
                   product_kernel, product_autograd);
}

}  // namespace torchmask
