#include "derivative.h"

namespace torchmask {

ReductionDerivative::ReductionDerivative(const Edges& edges, const SymInt& size, Combination how,
                                         ScalarType dtype, bool has_base, const Reduced& at,
                                         Count count)
    : edges_(edges), size_(size), values_(at.values), weights_(at.weights) {
  const bool is_mean = how.reduction == Reduction::kMean,
             base_is_term = has_base && how.includes_base;
  const Tensor counts = is_mean || has_base != base_is_term ? count({edges.groups}) : Tensor();
  if (has_base && !base_is_term) base_mask_ = counts.eq(0);
  if (is_mean) divisor_ = base_is_term ? counts.add(1) : counts.clamp_min(1);
  if (is_mean && size_of(number_of(reduced_as(dtype))) == 2) {
    shares_ = spmm(divisor_.to(at::kFloat).reciprocal(), {}, {{}, edges.groups},
                   edges.groups.ids.sym_numel())
                  .squeeze(0);
  }
  if (is_sum(how.reduction)) return;

  edges_.message = {message::kTieMask, at.result.detach(), values_.detach(),
                    weights_.defined() ? weights_.detach() : weights_};
  divisor_ = count(edges_);
  if (base_is_term) base_mask_ = at.base.eq(at.result).logical_or(at.base.isnan());
  divisor_ = base_mask_.defined() ? divisor_.add(base_mask_) : divisor_.clamp_min(1);
}

Tensor ReductionDerivative::push_forward(const Tensor& of_values, const Tensor& of_weights,
                                         const Tensor& of_base) const {
  Tensor sum = spmm(of_values, by_member(primal_of(weights_)), edges_, size_);
  if (of_weights.defined())
    sum = sum.add(spmm(primal_of(values_), by_member(of_weights), edges_, size_));
  sum = by_group(sum);
  return of_base.defined() ? sum.add(divided(at_base(of_base))) : sum;
}

Tensors ReductionDerivative::pull_back(const Tensor& grad, const SymInt& rows, const SymInt& heads,
                                       std::array<bool, 3> wanted) const {
  const Tensor share = by_group(grad);
  return {wanted[0] ? spmm(share, by_member(weights_), edges_.reversed(), rows) : Tensor(),
          wanted[1] ? by_member(sddmm(share, values_, edges_, heads)) : Tensor(),
          wanted[2] ? at_base(shares_.defined() ? divided(grad) : share) : Tensor()};
}

Tensor ReductionDerivative::at_base(const Tensor& tensor) const {
  return base_mask_.defined() ? tensor.where(base_mask_, 0) : tensor;
}

Tensor ReductionDerivative::divided(const Tensor& tensor) const {
  if (!divisor_.defined()) return tensor;
  return tensor.div(divisor_.to(accumulator_of(tensor.scalar_type()))).to(tensor.scalar_type());
}

Tensor ReductionDerivative::by_member(const Tensor& weights) const {
  return !shares_.defined() ? weights : weights.defined() ? weights.mul(shares_) : shares_;
}

}  // namespace torchmask
