#include <ATen/ops/ones.h>

#include "../support/autograd.h"
#include "../support/backend.h"
#include "../support/in_place.h"
#include "primitives.h"

namespace torchmask {

namespace {

void run_dropout(const Tensor& input, const Tensor& bias, const Tensor& residual,
                 const Tensor& seed, const DropoutPlan& plan, const Tensor& output) {
  if (output.is_meta() || output.numel() == 0) return;
  // Elements are independent, so iterate in the output's memory order.
  const at::DimVector order = memory_order(output);
  job::Dropout job{
      output.numel(),
      {rule_of(seed, plan.p), layout_of(output.sizes(), concrete(plan.stream_strides), order),
       plan.first.expect_int()},
      number_of(input.scalar_type()),
      number_of(output.scalar_type()),
      view_of(input, order),
      view_of(bias, order),
      view_of(residual, order),
      view_of(output, order),
      plan.scale,
      plan.shift_kept,
      plan.shift_dropped};
  Backend(output.device()).run(&job);
}

bool is_expanded(const Tensor& tensor) {
  const Shape strides = tensor.sym_strides();
  return std::any_of(strides.begin(), strides.end(), [](auto& s) { return surely_equal(s, 0); });
}

Tensor dropout_kernel(const Tensor& input, const OptionalTensor& bias,
                      const OptionalTensor& residual, const Tensor& seed, double p, double scale,
                      double shift_kept, double shift_dropped, Shape stream_strides, SymInt first,
                      ScalarType dtype) {
  const DropoutPlan plan{p, scale, shift_kept, shift_dropped, ShapeVector(stream_strides), first};
  const Tensor output =
      allocate_like(residual && !is_expanded(*residual) ? *residual : input, dtype);
  // Other pairs are rare. They run in the wider type, with a cast on one side.
  const ScalarType wide = c10::promoteTypes(input.scalar_type(), dtype);
  const bool direct = output.is_meta() || is_kernel_pair(input.scalar_type(), dtype);
  const Tensor target = direct || wide == dtype ? output : allocate_like(output, wide);
  run_dropout(direct ? input : input.to(wide), bias.value_or(Tensor()), residual.value_or(Tensor()),
              seed, plan, target);
  return target.is_same(output) ? output : output.copy_(target);
}

const Operator<decltype(dropout_kernel)> dropout_primitive("_dropout");

template <class Forward>
Tensor with_derivatives(const Tensor& input, const Tensor& bias, const Tensor& residual,
                        const Tensor& seed, DropoutPlan plan, ScalarType dtype,
                        const Forward& forward) {
  plan.shift_kept = plan.shift_dropped = -0.0;
  const ScalarType input_dtype = input.scalar_type();
  return differentiable(
      "Dropout", {input, bias, residual}, seed, forward,
      [&](const Tensors& t) { return apply_dropout(t[0], t[1], t[2], seed, plan, dtype); },
      [=](const Gradient& g) -> Tensors {
        if (const Tensor& grad = g.as_given[0];
            grad.is_sparse() && !g.wanted[1] && !g.wanted[2]) {  // It stays so, as in torch.
          const Tensor ones =
              at::ones({}, grad.options().layout(at::kStrided)).expand_symint(grad.sym_sizes());
          return {grad.mul(apply_dropout(ones, {}, {}, g.saved[0], plan, dtype)), {}, {}};
        }
        Tensor dropped;
        if (g.wanted[0] || g.wanted[1]) {
          dropped = apply_dropout(g.of_result(), {}, {}, g.saved[0], plan,
                                  g.wanted[1] ? dtype : input_dtype);
        }
        return {g.wanted[0] ? dropped : Tensor(), g.wanted[1] ? dropped : Tensor(),
                g.wanted[2] ? g.of_result() : Tensor()};
      });
}

Tensor dropout_autograd(const Tensor& input, const OptionalTensor& bias,
                        const OptionalTensor& residual, const Tensor& seed, double p, double scale,
                        double shift_kept, double shift_dropped, Shape stream_strides, SymInt first,
                        ScalarType dtype) {
  return with_derivatives(
      input, bias.value_or(Tensor()), residual.value_or(Tensor()), seed,
      {p, scale, shift_kept, shift_dropped, ShapeVector(stream_strides), first}, dtype, [&] {
        return dropout_primitive(input, bias, residual, seed, p, scale, shift_kept, shift_dropped,
                                 stream_strides, first, dtype);
      });
}

}  // namespace

SeededRule rule_of(const Tensor& seed, double p) {
  if (!seed.defined()) return {KeepRule(0, 0), nullptr};
  const int64_t* value = static_cast<const int64_t*>(seed.const_data_ptr());
  return seed.is_cpu() ? SeededRule{KeepRule(*value, p), nullptr}
                       : SeededRule{KeepRule(0, p), value};
}

bool is_kernel_pair(ScalarType a, ScalarType b) {
  return a == b || (c10::promoteTypes(a, b) == at::kFloat && (a == at::kFloat || b == at::kFloat));
}

Tensor apply_dropout(const Tensor& input, const Tensor& bias, const Tensor& residual,
                     const Tensor& seed, const DropoutPlan& plan, ScalarType dtype) {
  return dropout_primitive(input, if_defined(bias), if_defined(residual), seed, plan.p, plan.scale,
                           plan.shift_kept, plan.shift_dropped, plan.stream_strides, plan.first,
                           dtype);
}

void apply_dropout_in_place(const Tensor& target, const Tensor& seed, const DropoutPlan& plan) {
  with_derivatives(target, {}, {}, seed, plan, target.scalar_type(), [&] {
    mark_changed(target);
    run_dropout(target, {}, {}, seed, plan, target);
    return target;
  });
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_dropout(Tensor input, Tensor? bias, Tensor? residual, Tensor seed, float p, "
                   "float scale, float shift_kept, float shift_dropped, SymInt[] stream_strides, "
                   "SymInt first, ScalarType dtype) -> Tensor",
                   dropout_kernel, dropout_autograd);
}

}  // namespace torchmask
