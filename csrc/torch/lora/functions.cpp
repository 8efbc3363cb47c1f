#include <ATen/ops/_unsafe_view.h>

#include "../dropout/seed.h"
#include "../support/autograd.h"
#include "primitives.h"

namespace torchmask {
namespace {

using Autocast = std::optional<ScalarType>;

// The dtype in which F.linear would multiply this tensor.
ScalarType multiplied_as(const Tensor& tensor, Autocast autocast) {
  return autocast && tensor.scalar_type() != at::kDouble ? *autocast : tensor.scalar_type();
}

void check_operand(const char* op, const char* name, const Tensor& tensor, const Tensor& input) {
  check_real(op, name, tensor);
  check_same_device(op, name, tensor, input);
}

void check_same_dtype(const char* op, const char* name, const Tensor& tensor, const char* other,
                      ScalarType dtype, Autocast autocast) {
  TM_CHECK(dtype == autocast || tensor.scalar_type() == dtype, op, ": ", name, " must have ", other,
           "'s dtype ", dtype, ", but has ", tensor.scalar_type());
}

OptionalTensor seed_if_dropping(const Tensor& input, double p, const OptionalTensor& seed,
                                const OptionalGenerator& generator) {
  return p > 0 ? OptionalTensor(seed_for(input, seed, generator)) : std::nullopt;
}

Tensor dropout_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                      double p, Autocast autocast, const OptionalTensor& seed,
                      OptionalGenerator generator) {
  const char* op = "dropout_linear";
  check_real(op, "input", input);
  check_operand(op, "weight", weight, input);
  if (weight.dim() == 1) {
    const Tensor column =
        dropout_linear(input, weight.unsqueeze(0), bias, p, autocast, seed, generator);
    return at::_unsafe_view_symint(column, column.sym_sizes().slice(0, column.dim() - 1));
  }
  TM_CHECK(input.dim() >= 1 && weight.dim() == 2 && equal(input.sym_size(-1), weight.sym_size(1)),
           op, ": input must have shape [..., in] and weight [out, in], but they have ",
           input.sym_sizes(), " and ", weight.sym_sizes());
  const ScalarType compute = multiplied_as(weight, autocast);
  const auto multiply = [&](const OptionalTensor& row_bias) {
    return dropout_product(input, weight, row_bias, seed_if_dropping(input, p, seed, generator), p,
                           kY, compute, compute);
  };
  if (!bias) return multiply(std::nullopt);

  check_operand(op, "bias", *bias, input);
  check_same_dtype(op, "bias", *bias, "the weight", compute, autocast);
  const ShapeVector shape = replace_dims(input.sym_sizes(), input.dim() - 1, 1, weight.sym_size(0));
  check_broadcasts_to(op, "bias", *bias, shape);
  if (bias->dim() > 1) return multiply(std::nullopt).add(bias->to(compute));
  return multiply(expand_to(*bias, weight.sym_size(0)));
}

// What lora_linear and lora_add share.
class Adapter {
 public:
  Adapter(const char* op, const Tensor& input, const Tensor& a, const Tensor& b, Autocast autocast)
      : input_(input), a_(a), b_(b), compute_(multiplied_as(a, autocast)) {
    check_real(op, "input", input);
    check_operand(op, "lora_a", a, input);
    check_operand(op, "lora_b", b, input);
    check_same_dtype(op, "lora_b", b, "lora_a", compute_, autocast);
    TM_CHECK(input.dim() >= 1 && a.dim() == 2 && b.dim() == 2 &&
                 equal(input.sym_size(-1), a.sym_size(1)) && equal(a.sym_size(0), b.sym_size(1)),
             op,
             ": input must have shape [..., in], lora_a [rank, in] and lora_b [out, rank], but "
             "they have ",
             input.sym_sizes(), ", ", a.sym_sizes(), " and ", b.sym_sizes());
  }

  ShapeVector output_shape() const {
    return replace_dims(input_.sym_sizes(), input_.dim() - 1, 1, b_.sym_size(0));
  }

  Tensor apply(const OptionalTensor& weight, const OptionalTensor& addend,
               const OptionalTensor& seed, double p, double scaling, ScalarType dtype) const {
    // Autograd cannot save an inference tensor. In peft, the dropped copy is what gets saved.
    const bool copies = input_.is_inference() && requires_grad({a_, weight.value_or(Tensor())});
    return std::get<0>(lora(copies ? input_.clone() : input_, weight, addend, a_, b_, seed, p,
                            scaling, compute_, dtype));
  }

 private:
  const Tensor &input_, &a_, &b_;
  ScalarType compute_;
};

Tensor lora_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                   const Tensor& a, const Tensor& b, double scaling, double p, Autocast autocast,
                   const OptionalTensor& seed, OptionalGenerator generator) {
  const char* op = "lora_linear";
  const Adapter adapter(op, input, a, b, autocast);
  check_operand(op, "weight", weight, input);
  TM_CHECK(equal(weight.sym_sizes(), {b.sym_size(0), a.sym_size(1)}), op,
           ": weight must have shape [out, in], which the adapter makes [", b.sym_size(0), ", ",
           a.sym_size(1), "], but has ", weight.sym_sizes());
  const ScalarType dtype = multiplied_as(weight, autocast);
  check_same_dtype(op, "input", input, "the weight", dtype, autocast);
  if (bias) {
    check_operand(op, "bias", *bias, input);
    check_same_dtype(op, "bias", *bias, "the weight", dtype, autocast);
    check_broadcasts_to(op, "bias", *bias, adapter.output_shape());
  }
  return adapter.apply(weight, bias, seed_if_dropping(input, p, seed, generator), p, scaling,
                       dtype);
}

Tensor lora_add(const Tensor& base, const Tensor& input, const Tensor& a, const Tensor& b,
                double scaling, double p, Autocast autocast, const OptionalTensor& given_seed,
                OptionalGenerator generator) {
  const char* op = "lora_add";
  const Adapter adapter(op, input, a, b, autocast);
  check_operand(op, "base", base, input);
  const ShapeVector shape = adapter.output_shape();
  const ShapeVector result = broadcast(op, "base", base.sym_sizes(), "the adapter's output", shape);
  const OptionalTensor seed = seed_if_dropping(input, p, given_seed, generator);
  const bool term_is_broadcast =
      !std::equal(shape.begin(), shape.end(), result.begin(), result.end(), surely_equal);
  if (term_is_broadcast) {
    const ScalarType wide = c10::promoteTypes(base.scalar_type(), at::kFloat);
    return base.to(wide).add(adapter.apply({}, {}, seed, p, scaling, wide)).to(base.scalar_type());
  }
  return adapter.apply({}, base, seed, p, scaling, base.scalar_type());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  const std::vector<at::Tag> random{at::Tag::nondeterministic_seeded};
  define_function(library,
                  "dropout_linear(Tensor input, Tensor weight, Tensor? bias, float p, "
                  "ScalarType? autocast, Tensor? seed, Generator? generator) -> Tensor",
                  dropout_linear, random);
  define_function(
      library,
      "lora_linear(Tensor input, Tensor weight, Tensor? bias, Tensor lora_a, Tensor lora_b, float "
      "scaling, float p, ScalarType? autocast, Tensor? seed, Generator? generator) -> Tensor",
      lora_linear, random);
  define_function(
      library,
      "lora_add(Tensor base, Tensor input, Tensor lora_a, Tensor lora_b, float scaling, float p, "
      "ScalarType? autocast, Tensor? seed, Generator? generator) -> Tensor",
      lora_add, random);
}

}  // namespace torchmask
