// Runs the narrow products: in torchmask's kernels where a GPU has them, or else as dropout and
// matrix products.
#include <ATen/Parallel.h>
#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "../../kernels/cpu/tuning.h"
#include "../support/backend.h"
#include "primitives.h"

namespace torchmask {
namespace {

using Job = job::DropoutProduct;

struct Sizes {
  explicit Sizes(const Products& p)
      : tokens((p.x.defined() ? p.x : p.y).size(0)),
        features((p.w.defined() ? p.w : p.w_out).size(1)),
        rank((p.w.defined() ? p.w : p.w_out).size(0)) {}

  int64_t tokens, features, rank;
};

// Whether dropout and cuBLAS beat the fused kernels, which go down tokens in bands of features.
// They never do for a small product, since they take more launches.
bool suits_cublas(const Products& p, const Sizes& sizes) {
  constexpr int64_t kLarge = 1 << 18, kFewFeatures = 128, kManyFeatures = 1 << 16;
  if (sizes.tokens * sizes.features < kLarge) return false;
  const int64_t few = 8 * sizes.rank;  // The dropped copy is then no larger than 8 of y, or of w.
  const bool is_narrow = sizes.features < greater(kFewFeatures, few);
  const bool is_short = sizes.tokens < few && sizes.features >= kManyFeatures;
  const bool is_transposed = p.x.defined() && p.x.stride(0) == 1 && !p.x.is_contiguous();
  return is_narrow || is_short || is_transposed;
}

Tensor cast(const Tensor& tensor, ScalarType dtype) {
  return tensor.defined() && tensor.scalar_type() != dtype ? tensor.to(dtype) : tensor;
}

// Contiguous, and aligned to 16 bytes.
Tensor dense(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  const bool is_aligned = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  return is_aligned ? tensor.contiguous() : tensor.clone(at::MemoryFormat::Contiguous);
}

// Where to write `output` as `dtype`. If that is a temporary, `deliver` must follow.
Tensor target_for(const Tensor& output, ScalarType dtype) {
  return output.defined() && output.scalar_type() != dtype ? allocate_like(output, dtype) : output;
}

void deliver(const Tensor& output, const Tensor& target, const Tensor& addend = {}) {
  if (addend.defined()) {
    at::add_out(const_cast<Tensor&>(output), addend, target);
  } else if (!target.is_same(output)) {
    output.copy_(target);
  }
}

void* data_of(const Tensor& tensor) {
  return tensor.defined() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

Job::Weight weight_of(const Tensor& w) {
  if (!w.defined()) return {};
  return {data_of(w), number_of(w.scalar_type()), w.stride(0), w.stride(1)};
}

void run_fused(const Backend& backend, const Products& p, const Sizes& sizes, ScalarType compute) {
  const auto weight_dtype = [&](const Tensor& w) {
    return w.defined() && w.scalar_type() == at::kFloat ? at::kFloat : compute;
  };
  const ScalarType wanted = (p.x_out.defined() ? p.x_out : p.x).scalar_type();
  const ScalarType x_dtype = is_kernel_pair(wanted, compute) ? wanted : compute;
  const Tensor x = dense(cast(p.x, x_dtype)), y = dense(cast(p.y, compute));
  const Tensor w = cast(p.w, weight_dtype(p.w)), bias = dense(cast(p.bias, compute));
  const Tensor x_out = target_for(p.x_out, x_dtype), y_out = target_for(p.y_out, compute);
  const Tensor w_out = target_for(p.w_out, weight_dtype(p.w_out));

  // An addend that the kernel would have to round is added afterwards.
  const bool fuses_addend = p.addend.defined() && x_out.is_same(p.x_out);
  const bool one_row = fuses_addend && p.addend.stride(0) == 0;
  const Tensor addend =
      !fuses_addend ? Tensor() : dense(cast(one_row ? p.addend[0] : p.addend, x_dtype));

  const Job job{sizes.tokens,
                sizes.features,
                static_cast<int>(sizes.rank),
                number_of(x_dtype),
                number_of(compute),
                data_of(x),
                data_of(y),
                weight_of(w),
                data_of(x_out),
                data_of(y_out),
                weight_of(w_out),
                data_of(bias),
                data_of(addend),
                one_row ? 0 : sizes.features,
                rule_of(p.seed, p.p),
                static_cast<float>(DropoutPlan::standard(p.p, {}).scale * p.scaling)};
  backend.run(&job);
  deliver(p.x_out, x_out, fuses_addend ? Tensor() : p.addend);
  deliver(p.y_out, y_out);
  deliver(p.w_out, w_out);
}

// With a narrow weight the CPU goes by blocks of tokens, in float, so that dropped and widened
// values never leave the cache.
void run_in_blocks(const Products& p, const Sizes& sizes, ScalarType compute,
                   bool is_ampere_or_later) {
  const bool blocked = (p.x.defined() ? p.x : p.y).is_cpu() && sizes.rank <= Job::kMaxRank;
  const int64_t cached = cpu::tuning::kProductElements * at::get_num_threads();
  const int64_t block = blocked ? greater<int64_t>(16, cached / sizes.features) : sizes.tokens;
  const ScalarType work = blocked ? c10::promoteTypes(compute, at::kFloat) : compute;
  const auto ready = [&](const Tensor& factor) { return cast(cast(factor, compute), work); };
  // The gradient of a float32 weight need not fit 16 bits, and cuBLAS can write it as float32.
  const bool widens_w = is_ampere_or_later && p.w_out.defined() &&
                        p.w_out.scalar_type() == at::kFloat && c10::elementSize(work) == 2;
  const Tensor w = ready(p.w), bias = ready(p.bias),
               w_sum = widens_w ? p.w_out : target_for(p.w_out, work);
  // The products of x apply dropout's scale, so that its dropped copy rounds nothing.
  const double scaling = p.p < 1 ? p.scaling / (1 - p.p) : p.scaling;

  for (int64_t t = 0; t < sizes.tokens; t += block) {
    const auto rows = [&](const Tensor& matrix) {
      return matrix.defined() && block < sizes.tokens ? matrix.slice(0, t, t + block) : matrix;
    };
    const DropoutPlan plan = DropoutPlan::standard(p.p, {sizes.features, 1}, t * sizes.features);
    DropoutPlan unscaled = plan;
    unscaled.scale = 1;
    const Tensor y = ready(rows(p.y));
    Tensor x = rows(p.x);
    if (x.defined() && c10::promoteTypes(x.scalar_type(), compute) != compute) x = x.to(compute);
    x = x.defined() && p.seed.defined() ? apply_dropout(x, {}, {}, p.seed, unscaled, work)
                                        : cast(x, work);

    if (p.y_out.defined()) {
      const Tensor output = rows(p.y_out);
      Tensor target = target_for(output, work);
      at::addmm_out(target, bias.defined() ? bias : target, x, w.t(), int{bias.defined()}, scaling);
      deliver(output, target);
    }
    if (widens_w) {
      w_sum.copy_(at::mm(y.t(), x, at::kFloat).mul_(scaling));
    } else if (p.w_out.defined()) {
      w_sum.addmm_(y.t(), x, /*beta=*/int{t > 0}, scaling);
    }
    if (p.x_out.defined()) {
      const Tensor output = rows(p.x_out), target = target_for(output, work);
      target.addmm_(y, w, /*beta=*/0, p.scaling);
      if (p.seed.defined()) apply_dropout_in_place(target, p.seed, plan);
      deliver(output, target, rows(p.addend));
    }
  }
  deliver(p.w_out, w_sum);
}

}  // namespace

void Products::run(ScalarType compute) const {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Sizes sizes(*this);
  if (sizes.tokens == 0 || sizes.features == 0 || sizes.rank == 0) {  // Every sum is empty.
    if (x_out.defined()) addend.defined() ? x_out.copy_(addend) : x_out.zero_();
    if (y_out.defined()) bias.defined() ? y_out.copy_(bias) : y_out.zero_();
    if (w_out.defined()) w_out.zero_();
    return;
  }
  const Backend backend((x.defined() ? x : y).device());
  const bool is_ampere_or_later = backend.gpu() && backend.gpu()->has_dropout_product();
  if (is_ampere_or_later && compute != at::kDouble && sizes.features % 8 == 0 &&
      !suits_cublas(*this, sizes) &&
      sizes.rank <= (seed.defined() ? Job::kMaxRank : cuda::tuning::kUndroppedRank)) {
    run_fused(backend, *this, sizes, compute);
  } else {
    run_in_blocks(*this, sizes, compute, is_ampere_or_later);
  }
}

Tensor as_matrix(const Tensor& tensor) {
  if (!tensor.defined() || tensor.dim() == 2) return tensor;
  const Shape shape = tensor.sym_sizes();
  return tensor.reshape_symint({product(shape.slice(0, shape.size() - 1)), shape.back()});
}

}  // namespace torchmask
