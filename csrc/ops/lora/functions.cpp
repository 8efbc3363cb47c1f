#include <ATen/ops/_unsafe_view.h>

#include "../dropout/seed.h"
#include "primitives.h"

namespace torchmask {
namespace {

Tensor dropout_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                      double p, std::optional<ScalarType> autocast, const OptionalTensor& seed,
                      OptionalGenerator generator) {
  const char* op = "dropout_linear";
  check_real(op, "input", input);
  check_real(op, "weight", weight);
  check_same_device(op, "weight", weight, input);
  if (weight.dim() == 1) {
    const Tensor column =
        dropout_linear(input, weight.unsqueeze(0), bias, p, autocast, seed, generator);
    return at::_unsafe_view_symint(column, column.sym_sizes().slice(0, column.dim() - 1));
  }
  TORCH_CHECK(
      input.dim() >= 1 && weight.dim() == 2 && equal(input.sym_size(-1), weight.sym_size(1)), op,
      ": input must have shape [..., in] and weight [out, in], but they have ", input.sym_sizes(),
      " and ", weight.sym_sizes());
  const bool casts = autocast && weight.scalar_type() != at::kDouble;
  const ScalarType compute = casts ? *autocast : weight.scalar_type();
  const auto multiply = [&](const OptionalTensor& row_bias) {
    return dropout_product(input, weight, row_bias, seed_for(input, seed, generator), p,
                           job::DropoutProduct::kY, compute, compute);
  };
  if (!bias) return multiply(std::nullopt);

  check_real(op, "bias", *bias);
  check_same_device(op, "bias", *bias, input);
  TORCH_CHECK(casts || bias->scalar_type() == compute, op, ": bias must have the weight's dtype ",
              compute, ", but has ", bias->scalar_type());
  const ShapeVector shape = replace_dims(input.sym_sizes(), input.dim() - 1, 1, weight.sym_size(0));
  check_broadcasts_to(op, "bias", *bias, shape);
  if (bias->dim() > 1) return multiply(std::nullopt).add(bias->to(compute));
  return multiply(expand_to(*bias, weight.sym_size(0)));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  const std::vector<at::Tag> random{at::Tag::nondeterministic_seeded};
  define_function(library,
                  "dropout_linear(Tensor input, Tensor weight, Tensor? bias, float p, "
                  "ScalarType? autocast, Tensor? seed, Generator? generator) -> Tensor",
                  dropout_linear, random);
}

}  // namespace torchmask
