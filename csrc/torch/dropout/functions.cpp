#include <ATen/native/TypeProperties.h>

#include "../support/autograd.h"
#include "../support/in_place.h"
#include "primitives.h"
#include "seed.h"

namespace torchmask {
namespace {

// Row-major strides over `shape` with each shared dim counted as 1, and 0 along it.
ShapeVector stream_strides(const char* op, Shape shape, at::IntArrayRef shared_dims = {}) {
  const int64_t dims = shape.size();
  c10::SmallVector<bool, 8> shared(dims, false);
  for (const int64_t dim : shared_dims) {
    TM_CHECK_INDEX(dim >= -dims && dim < dims, op, ": shared_dims must lie in [", -dims, ", ", dims,
                   ") for shape ", shape, ", but has ", dim);
    shared[dim < 0 ? dim + dims : dim] = true;
  }
  ShapeVector strides(dims, 0);
  SymInt stride = 1;
  for (int64_t d = dims - 1; d >= 0; --d) {
    if (shared[d] || surely_equal(shape[d], 1)) continue;
    strides[d] = stride;
    stride *= shape[d];
  }
  return strides;
}

// Keeps the mean and variance of SELU's output (Klambauer et al., 2017).
void make_alpha(DropoutPlan& plan) {
  constexpr double kSaturation = 1.7580993408473766;
  const double p = plan.p;
  if (p == 1) return;
  plan.scale = 1 / std::sqrt((kSaturation * kSaturation * p + 1) * (1 - p));
  plan.shift_kept = kSaturation * plan.scale * p;
  plan.shift_dropped = kSaturation * plan.scale * (p - 1);
}

// `input` may be the part, from `origin`, of a tensor of shape `whole`.
DropoutPlan plan_for(const Tensor& input, double p, at::IntArrayRef shared_dims, bool alpha,
                     OptionalShape whole = {}, OptionalShape origin = {}) {
  const char* op = alpha ? "alpha_dropout" : "dropout";
  check_real(op, "input", input);
  auto plan =
      DropoutPlan::standard(p, stream_strides(op, whole.value_or(input.sym_sizes()), shared_dims));
  for (size_t d = 0; origin && d < origin->size(); ++d)
    plan.first += origin->at(d) * plan.stream_strides[d];
  if (alpha) make_alpha(plan);
  return plan;
}

Tensor dropout(const Tensor& input, double p, at::IntArrayRef shared_dims, bool alpha,
               const OptionalTensor& seed, OptionalGenerator generator, OptionalShape whole,
               OptionalShape origin) {
  const DropoutPlan plan = plan_for(input, p, shared_dims, alpha, whole, origin);
  return apply_dropout(input, {}, {}, seed_for(input, seed, generator), plan, input.scalar_type());
}

void dropout_(const Tensor& input, double p, at::IntArrayRef shared_dims, bool alpha,
              const OptionalTensor& given_seed, OptionalGenerator generator) {
  const DropoutPlan plan = plan_for(input, p, shared_dims, alpha);
  Tensor seed = given_seed.value_or(Tensor());
  const bool direct = prepare_to_write("dropout", input, {&seed});
  seed = seed_for(input, if_defined(seed), generator);
  if (direct) return apply_dropout_in_place(input, seed, plan);
  input.copy_(apply_dropout(input, {}, {}, seed, plan, input.scalar_type()));
}

Tensor dropout_mask(const Tensor& seed, double p, Shape shape, at::IntArrayRef shared_dims,
                    std::optional<c10::Device> device) {
  const char* op = "dropout_mask";
  check_dense(op, "seed", seed);
  check_sizes(op, "shape", shape);
  const Tensor placed = device ? convert(seed, seed.options().device(*device)) : seed;
  check_dense(op, "the mask", placed);
  DropoutPlan plan = DropoutPlan::standard(p, stream_strides(op, shape, shared_dims));
  plan.scale = 1;
  const Tensor ones = placed.new_ones({}, at::kBFloat16).expand_symint(shape);
  return apply_dropout(ones, {}, {}, placed.reshape({}), plan, at::kBFloat16).to(at::kBool);
}

Tensor dropout_add(const Tensor& input, const Tensor& residual, const OptionalTensor& bias,
                   double p, const OptionalTensor& seed, OptionalGenerator generator,
                   at::IntArrayRef shared_dims) {
  const char* op = "dropout_add";
  check_real(op, "input", input);
  ShapeVector dropped(input.sym_sizes());
  at::native::ResultTypeState types = at::native::update_result_type_state(input, {});
  const auto admit = [&](const char* name, const Tensor& addend) {
    check_dense(op, name, addend);
    if (addend.dim() > 0 || !addend.is_cpu()) check_same_device(op, name, addend, input);
    TM_CHECK(!addend.is_complex(), op, ": ", name, " must be real, but has dtype ",
             addend.scalar_type());
    types = at::native::update_result_type_state(addend, types);
  };
  admit("residual", residual);
  if (bias) {
    admit("bias", *bias);
    dropped = broadcast(op, "input", dropped, "bias", bias->sym_sizes());
  }
  const ShapeVector shape = broadcast(op, "input", dropped, "residual", residual.sym_sizes());
  const ScalarType dtype = at::native::result_type(types);

  // Where only the residual has a dim, one decision is shared along it.
  ShapeVector strides = stream_strides(op, dropped, shared_dims);
  strides.insert(strides.begin(), shape.size() - dropped.size(), 0);
  const auto ready = [&](const Tensor& addend) {
    return expand_to(convert(addend, input.options().dtype(dtype)), shape);
  };
  // Only a 0-dim input can be wider than the result.
  return apply_dropout(input.dim() == 0 ? ready(input) : expand_to(input, shape),
                       bias ? ready(*bias) : Tensor(), ready(residual),
                       seed_for(input, seed, generator),
                       DropoutPlan::standard(p, std::move(strides)), dtype);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  const std::vector<at::Tag> random{at::Tag::nondeterministic_seeded};
  define_function(library,
                  "dropout(Tensor input, float p, int[] shared_dims=[], bool alpha=False, "
                  "Tensor? seed=None, Generator? generator=None, SymInt[]? whole=None, "
                  "SymInt[]? origin=None) -> Tensor",
                  dropout, random);
  define_function(
      library,
      "dropout_(Tensor(a!) input, float p, int[] shared_dims, bool alpha, Tensor? seed, "
      "Generator? generator) -> ()",
      dropout_, random);
  define_function(library,
                  "dropout_mask(Tensor seed, float p, SymInt[] shape, int[] shared_dims, Device? "
                  "device) -> Tensor",
                  dropout_mask);
  define_function(library,
                  "dropout_add(Tensor input, Tensor residual, Tensor? bias, float p, Tensor? seed, "
                  "Generator? generator, int[] shared_dims) -> Tensor",
                  dropout_add, random);
}

}  // namespace torchmask
