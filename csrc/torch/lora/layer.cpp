// A LoRA layer as one primitive and one autograd node.
//
// The adapter's term is written first, and the base layer's matrix product accumulates into it.
// That makes the addition free, forward and backward.
#include <ATen/ops/mm.h>

#include "../support/autograd.h"
#include "primitives.h"

namespace torchmask {

const decltype(lora) lora("_lora");

namespace {

ShapeVector with_last_dim(const Tensor& tensor, const SymInt& size) {
  return replace_dims(tensor.sym_sizes(), tensor.dim() - 1, 1, size);
}

std::tuple<Tensor, Tensor> lora_kernel(const Tensor& input, const OptionalTensor& weight,
                                       const OptionalTensor& addend, const Tensor& a,
                                       const Tensor& b, const OptionalTensor& seed, double p,
                                       double scaling, ScalarType compute, ScalarType dtype) {
  const Tensor output = allocate(with_last_dim(input, b.sym_size(0)), input.options().dtype(dtype));
  const Tensor hidden =
      allocate(with_last_dim(input, a.sym_size(0)), input.options().dtype(compute));
  if (output.is_meta()) return {output, hidden};

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor x = as_matrix(input), base_x = weight ? x.to(dtype) : Tensor();
  Products down;
  down.x = weight && dtype == compute ? base_x : x;
  down.w = a;
  down.y_out = as_matrix(hidden);
  down.seed = seed.value_or(Tensor());
  down.p = p;
  down.run(compute);

  Products up;
  up.y = down.y_out;
  up.w = b.t();
  up.x_out = as_matrix(output);
  if (addend) up.addend = as_matrix(expand_to(addend->to(dtype), output.sym_sizes()));
  // A term that is computed in float32 may fit float16 only once the base has been added to it.
  const bool base_is_first = weight && dtype == at::kHalf && compute != at::kHalf;
  if (base_is_first) {
    const Tensor transposed = weight->to(dtype).t();
    up.addend = addend ? up.addend.addmm(base_x, transposed) : base_x.mm(transposed);
  }
  up.scaling = scaling;
  up.run(compute);

  if (weight && !base_is_first) up.x_out.addmm_(base_x, weight->to(dtype).t());
  return {output, hidden};
}

// The gradients of the input, `a` and `b`, from that of the output. One that is not `wanted` is
// empty. This has no derivative of its own.
std::tuple<Tensor, Tensor, Tensor> lora_backward_kernel(
    const Tensor& grad, const OptionalTensor& input, const OptionalTensor& weight, const Tensor& a,
    const Tensor& b, const Tensor& hidden, const OptionalTensor& seed, double p, double scaling,
    ScalarType input_dtype, std::array<bool, 3> wanted) {
  const at::AutoDispatchBelowADInplaceOrView below;
  const auto [wants_input, wants_a, wants_b] = wanted;
  const auto make = [&](bool is_wanted, Shape shape, ScalarType dtype) {
    return allocate(is_wanted ? shape : Shape(SymInt(0)), grad.options().dtype(dtype));
  };
  const ScalarType dtype = grad.scalar_type(), compute = hidden.scalar_type();
  const Tensor input_grad =
      make(wants_input, with_last_dim(grad, a.sym_size(1)), weight ? dtype : input_dtype);
  const Tensor a_grad = make(wants_a, a.sym_sizes(), a.scalar_type());
  const Tensor b_grad = make(wants_b, b.sym_sizes(), b.scalar_type());
  if (grad.is_meta()) return {input_grad, a_grad, b_grad};

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Products up;
  up.x = as_matrix(grad).contiguous();
  up.w = b.t();
  up.y = as_matrix(hidden);
  if (wants_input || wants_a) up.y_out = allocate(up.y.sym_sizes(), hidden.options());
  if (wants_b) up.w_out = b_grad.t();
  up.scaling = scaling;
  up.run(compute);
  if (!up.y_out.defined()) return {input_grad, a_grad, b_grad};

  Products down;
  if (wants_a) down.x = as_matrix(weight && dtype == compute ? input->to(dtype) : *input);
  down.w = a;
  down.y = up.y_out;
  if (wants_input) down.x_out = as_matrix(input_grad);
  if (wants_a) down.w_out = a_grad;
  down.seed = seed.value_or(Tensor());
  down.p = p;
  down.run(compute);

  if (wants_input && weight) down.x_out.addmm_(up.x, weight->to(dtype));
  return {input_grad, a_grad, b_grad};
}

const Operator<decltype(lora_backward_kernel)> lora_backward("_lora_backward");

// The layer's gradients, from what its node saved.
struct LoraPullback {
  enum Input { kInput, kWeight, kAddend, kA, kB, kInputs };
  enum Kept { kSavedInput, kSavedWeight, kSavedA, kSavedB, kSavedSeed, kSavedHidden };

  double p, scaling;
  ScalarType input_dtype;

  Tensors operator()(const Gradient& g) const {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor grad = g.of_result(0), hidden_grad = g.of_result(1);
    const bool is_differentiated = c10::GradMode::is_enabled() || is_transforming() ||
                                   has_tangent(g.saved) || has_tangent(grad);
    Tensors grads(kInputs);
    if (is_differentiated || hidden_grad.defined()) {
      compose(g, grad, hidden_grad, grads);
    } else if (g.wanted[kInput] || g.wanted[kA] || g.wanted[kB]) {
      const Tensors& s = g.saved;
      std::tie(grads[kInput], grads[kA], grads[kB]) =
          lora_backward(grad, if_defined(s[kSavedInput]), if_defined(s[kSavedWeight]), s[kSavedA],
                        s[kSavedB], s[kSavedHidden], if_defined(s[kSavedSeed]), p, scaling,
                        input_dtype, {g.wanted[kInput], g.wanted[kA], g.wanted[kB]});
    }
    if (g.wanted[kWeight] && grad.defined()) {
      grads[kWeight] =
          at::mm(as_matrix(grad).t(), as_matrix(g.saved[kSavedInput]).to(grad.scalar_type()));
    }
    grads[kAddend] = grad;
    for (int k = 0; k < kInputs; ++k) {
      if (!g.wanted[k]) grads[k].reset();
    }
    return grads;
  }

  // What lora_backward computes, from ops that have derivatives. Only those give `hidden` a
  // gradient.
  void compose(const Gradient& g, const Tensor& grad, Tensor hidden_grad, Tensors& grads) const {
    const Tensor &a = g.saved[kSavedA], &b = g.saved[kSavedB], &hidden = g.saved[kSavedHidden],
                 &weight = g.saved[kSavedWeight];
    const OptionalTensor seed = if_defined(g.saved[kSavedSeed]);
    const ScalarType compute = hidden.scalar_type();
    if (grad.defined()) {
      const Tensor scaled = grad.to(compute).mul(scaling), through_b = scaled.matmul(b.to(compute));
      hidden_grad = hidden_grad.defined() ? hidden_grad.add(through_b) : through_b;
      if (g.wanted[kB]) grads[kB] = at::mm(as_matrix(scaled).t(), as_matrix(hidden));
    }
    if (g.wanted[kA])
      grads[kA] = dropout_product(g.saved[kSavedInput], hidden_grad, {}, seed, p, kW, compute,
                                  a.scalar_type());
    if (!g.wanted[kInput]) return;
    grads[kInput] = dropout_product(a, hidden_grad, {}, seed, p, kX, compute, input_dtype);
    if (grad.defined() && weight.defined())
      grads[kInput] = grads[kInput].add(grad.matmul(weight.to(grad.scalar_type())));
  }
};

std::tuple<Tensor, Tensor> lora_autograd(const Tensor& input, const OptionalTensor& weight,
                                         const OptionalTensor& addend, const Tensor& a,
                                         const Tensor& b, const OptionalTensor& seed, double p,
                                         double scaling, ScalarType compute, ScalarType dtype) {
  const auto layer = [&](const Tensor& input, const OptionalTensor& weight,
                         const OptionalTensor& addend, const Tensor& a, const Tensor& b) {
    return lora(input, weight, addend, a, b, seed, p, scaling, compute, dtype);
  };
  // The product rule: one call for each of the three factors in a row.
  const auto pushforward = [&](const Tensors& t) {
    const Tensor x = input._fw_primal(0), down = a._fw_primal(0), up = b._fw_primal(0);
    const auto [by_input, hidden_by_input] =
        layer(t[0], weight ? weight->_fw_primal(0) : weight, if_defined(t[2]), down, up);
    const auto [by_a, hidden_by_a] = layer(x, if_defined(t[1]), by_input, t[3], up);
    return std::tuple(std::get<0>(layer(x, {}, by_a, down, t[4])),
                      hidden_by_input.add(hidden_by_a));
  };
  const Tensor base = weight.value_or(Tensor());
  return differentiable(
      "Lora", {input, base, addend.value_or(Tensor()), a, b},
      {{requires_grad({a, base}) ? input : Tensor(), input.requires_grad() ? base : Tensor(), a, b,
        seed.value_or(Tensor())},
       /*results=*/1},
      [&] { return layer(input, weight, addend, a, b); }, pushforward,
      LoraPullback{p, scaling, input.scalar_type()});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(
      library,
      "_lora(Tensor input, Tensor? weight, Tensor? addend, Tensor a, Tensor b, Tensor? seed, float "
      "p, float scaling, ScalarType compute, ScalarType dtype) -> (Tensor, Tensor)",
      lora_kernel, lora_autograd);
  define_primitive(library,
                   "_lora_backward(Tensor grad, Tensor? input, Tensor? weight, Tensor a, Tensor b, "
                   "Tensor hidden, Tensor? seed, float p, float scaling, ScalarType input_dtype, "
                   "bool[3] wanted) -> (Tensor, Tensor, Tensor)",
                   lora_backward_kernel);
}

}  // namespace torchmask
