#include <ATen/Parallel.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "../../cpu/tuning.h"
#include "../support/autograd.h"
#include "../support/backend.h"
#include "primitives.h"

namespace torchmask {

const decltype(dropout_product) dropout_product("_dropout_product");

namespace {

using Job = job::DropoutProduct;
using Factors = std::array<Tensor, 3>;  // Indexed by Job::Factor.

// The places of the two factors other than `result`.
int first_other(int result) { return result == Job::kX ? Job::kW : Job::kX; }
int second_other(int result) { return result == Job::kY ? Job::kW : Job::kY; }

Factors factors_of(const Tensor& a, const Tensor& b, int result, const Tensor& in_its_place) {
  Factors factors;
  factors[first_other(result)] = a;
  factors[second_other(result)] = b;
  factors[result] = in_its_place;
  return factors;
}

// Each of these two takes matrices, of which the one at `result` is to be written.

void run_fused(const Gpu& gpu, Factors matrices, int result, const Tensor& bias, const Tensor& seed,
               double p, ScalarType compute) {
  const Tensor output = matrices[result];
  for (int k : {Job::kX, Job::kW, Job::kY}) {
    Tensor& matrix = matrices[k];
    const bool fits = k == Job::kX ? is_kernel_pair(matrix.scalar_type(), compute)
                                   : matrix.scalar_type() == compute;
    if (!fits) matrix = k == result ? allocate_like(matrix, compute) : matrix.to(compute);
    matrix = matrix.contiguous();
  }
  const auto& [x, w, y] = matrices;
  const Tensor ready_bias = bias.defined() ? bias.to(compute).contiguous() : bias;
  const Job job{static_cast<Job::Factor>(result),
                x.size(0),
                x.size(1),
                static_cast<int>(w.size(0)),
                real_of(x.scalar_type()),
                real_of(compute),
                view_of(x).data,
                view_of(w).data,
                view_of(y).data,
                view_of(ready_bias).data,
                rule_of(seed, p),
                static_cast<float>(DropoutPlan::standard(p, {}).scale)};
  gpu.run(job::AnyGpuJob(&job));
  if (!matrices[result].is_same(output)) output.copy_(matrices[result]);
}

// The dropout kernel, then torch's matrix product. With a narrow weight on the CPU that goes by
// blocks of tokens, whose dropped values never leave the cache.
void run_in_blocks(const Factors& matrices, int result, const Tensor& bias, const Tensor& seed,
                   double p, ScalarType compute) {
  const auto& [x, w, y] = matrices;
  const int64_t tokens = x.size(0), features = x.size(1);
  const bool blocked = x.is_cpu() && w.size(0) <= Job::kMaxRank;
  const int64_t cached = cpu::tuning::kProductElements * at::get_num_threads();
  const int64_t block = blocked ? greater<int64_t>(16, cached / features) : tokens;
  const ScalarType work = blocked ? c10::promoteTypes(compute, at::kFloat) : compute;
  const auto ready = [&](const Tensor& factor) { return factor.to(compute).to(work); };
  const Tensor weight = result == Job::kW ? Tensor() : ready(w);

  Tensor weight_sum;
  for (int64_t t = 0; t < tokens; t += block) {
    const Tensor xs = x.slice(0, t, t + block), ys = y.slice(0, t, t + block);
    const DropoutPlan plan = DropoutPlan::standard(p, {features, 1}, t * features);
    if (result == Job::kX) {
      xs.copy_(apply_dropout(at::mm(ready(ys), weight), {}, {}, seed, plan, work));
      continue;
    }
    const bool widens = c10::promoteTypes(x.scalar_type(), compute) == compute;
    const Tensor dropped = apply_dropout(widens ? xs : xs.to(compute), {}, {}, seed, plan, work);
    if (result == Job::kY) {
      ys.copy_(bias.defined() ? at::addmm(ready(bias), dropped, weight.t())
                              : at::mm(dropped, weight.t()));
    } else if (t == 0) {
      weight_sum = at::mm(ready(ys).t(), dropped);
    } else {
      weight_sum.addmm_(ready(ys).t(), dropped);
    }
  }
  if (result == Job::kW) w.copy_(weight_sum);
}

Tensor product_kernel(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                      const Tensor& seed, double p, int64_t result, ScalarType compute,
                      ScalarType dtype) {
  const ShapeVector shape = result == Job::kW ? ShapeVector{b.sym_size(-1), a.sym_size(-1)}
                            : result == Job::kX
                                ? replace_dims(b.sym_sizes(), b.dim() - 1, 1, a.sym_size(1))
                                : replace_dims(a.sym_sizes(), a.dim() - 1, 1, b.sym_size(0));
  Tensor output = allocate(shape, a.options().dtype(dtype));
  if (output.is_meta()) return output;
  if (a.numel() == 0 || b.numel() == 0) return bias ? output.copy_(*bias) : output.zero_();

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Factors matrices = factors_of(a, b, result, output);
  for (Tensor& matrix : matrices) matrix = matrix.reshape({-1, matrix.size(-1)});
  const Backend backend(output.device());
  if (backend.gpu() && compute != at::kDouble && matrices[Job::kW].size(0) <= Job::kMaxRank &&
      backend.gpu()->has_tf32()) {
    run_fused(*backend.gpu(), matrices, result, bias.value_or(Tensor()), seed, p, compute);
  } else {
    run_in_blocks(matrices, result, bias.value_or(Tensor()), seed, p, compute);
  }
  return output;
}

// The gradient by either factor is the same product, with the result's gradient in its place.
Tensor product_autograd(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                        const Tensor& seed, double p, int64_t result, ScalarType compute,
                        ScalarType dtype) {
  const std::array<ScalarType, 2> dtypes{a.scalar_type(), b.scalar_type()};
  return differentiable(
      "DropoutProduct", {a, b, bias.value_or(Tensor())},
      {b.requires_grad() ? a : Tensor(), a.requires_grad() ? b : Tensor(), seed},
      [&] { return dropout_product(a, b, bias, seed, p, result, compute, dtype); },
      [&](const Tensors& t) {
        return dropout_product(t[0], b._fw_primal(0), if_defined(t[2]), seed, p, result, compute,
                               dtype)
            .add(dropout_product(a._fw_primal(0), t[1], {}, seed, p, result, compute, dtype));
      },
      [=](const Gradient& g) -> Tensors {
        const Factors factors = factors_of(g.saved[0], g.saved[1], result, g.of_result());
        const auto by = [&](int input, int factor) {
          if (!g.wanted[input]) return Tensor();
          return dropout_product(factors[first_other(factor)], factors[second_other(factor)], {},
                                 g.saved[2], p, factor, compute, dtypes[input]);
        };
        return {by(0, first_other(result)), by(1, second_other(result)),
                g.wanted[2] ? g.of_result() : Tensor()};
      });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_dropout_product(Tensor a, Tensor b, Tensor? bias, Tensor seed, float p, "
                   "int result, ScalarType compute, ScalarType dtype) -> Tensor",
                   product_kernel, product_autograd);
}

}  // namespace torchmask
