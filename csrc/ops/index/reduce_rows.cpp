// scatter_reduce on narrow rows. Its derivatives make a tensor as large as the members, which those
// in reduce.cpp avoid at the price of a sort.
#include <ATen/ops/ones.h>

#include "../support/autograd.h"
#include "reduce_into.h"

namespace torchmask {

const decltype(reduce_rows) reduce_rows("_reduce_rows");

namespace {

// The linearisation of a reduction: the sum of the members and of the base that take part in a
// result, divided by their number.
class Shares {
 public:
  Shares(const Address& at, Shape shape, Reduction reduction, bool includes_base,
         const Tensor& members, const Tensor& base, const Tensor& result)
      : at_(at) {
    const auto [dim, dims, along] = at.span;
    const auto integers = at.index.options().dtype(id_dtype(at.index.sym_numel(), 0));
    if (is_sum(reduction)) {
      const Tensor ones = at::ones({}, integers).expand_symint(at.index.sym_sizes());
      counts_ = sum_rows(ones, at.index, {}, {}, shape.slice(dim, dims), 0, dims, along, at.mode,
                         false, false, "scatter_reduce");
      while (counts_.dim() + dim < int64_t(shape.size())) counts_ = counts_.unsqueeze(-1);
    } else {
      member_mask_ = attains(members, pick(result.detach()));
      counts_ = sum(member_mask_.to(integers), {}, shape);
    }
    base_mask_ = !includes_base      ? counts_.eq(0)
                 : is_sum(reduction) ? Tensor()
                                     : attains(base, result);
    counts_ = reduction == Reduction::kSum ? Tensor()
              : base_mask_.defined()       ? counts_.add(base_mask_)
                                           : counts_.add(1);
  }

  Tensor push_forward(const Tensor& members, const Tensor& base) const {
    const ScalarType wide = c10::promoteTypes(base.scalar_type(), at::kFloat);
    const Tensor sums = sum(only(member_mask_, members).to(wide), only(base_mask_, base).to(wide),
                            base.sym_sizes());
    return divided(sums).to(base.scalar_type());
  }

  Tensors pull_back(const Gradient& g) const {
    const Tensor share = divided(g.of_result());
    return {g.wanted[0] ? only(member_mask_, pick(share)) : Tensor(),
            g.wanted[1] ? only(base_mask_, share) : Tensor()};
  }

 private:
  static Tensor attains(const Tensor& terms, const Tensor& result) {
    return terms.eq(result).logical_or(terms.isnan());
  }

  static Tensor only(const Tensor& mask, const Tensor& tensor) {
    return mask.defined() ? tensor.where(mask, 0) : tensor;
  }

  // A count need not fit the 16 bits of a gradient.
  Tensor divided(const Tensor& tensor) const {
    if (!counts_.defined()) return tensor;
    return tensor.div(counts_.to(accumulator_of(tensor.scalar_type()))).to(tensor.scalar_type());
  }

  Tensor pick(const Tensor& table) const {
    const auto [dim, dims, along] = at_.span;
    return gather(table, at_.index, {}, dim, dims, along, at_.mode, 0, false, "scatter_reduce");
  }

  Tensor sum(const Tensor& members, const Tensor& base, Shape shape) const {
    const auto [dim, dims, along] = at_.span;
    return sum_rows(members, at_.index, {}, if_defined(base), shape, dim, dims, along, at_.mode,
                    /*deterministic=*/true, false, "scatter_reduce");
  }

  const Address at_;
  Tensor member_mask_, base_mask_;  // What takes part. An undefined mask means everything.
  Tensor counts_;                   // Undefined for a sum, which divides by nothing.
};

Tensor reduce_rows_kernel(const Tensor& input, const Tensor& index, const Tensor& base, int64_t dim,
                          int64_t dims, OptionalDim along, int64_t mode, int64_t reduction,
                          bool includes_base, bool check, std::string_view op) {
  Tensor output = allocate(base.sym_sizes(), base.options());
  if (output.is_meta()) return output;
  ReduceInto{output,       base, input, {index, mode, {dim, dims, along}}, Reduction(reduction),
             includes_base}
      .run(check, op);
  return output;
}

Tensor reduce_rows_autograd(const Tensor& input, const Tensor& index, const Tensor& base,
                            int64_t dim, int64_t dims, OptionalDim along, int64_t mode,
                            int64_t kind, bool includes_base, bool check, std::string_view op) {
  const Span span{dim, dims, along};
  const auto reduction = Reduction(kind);
  const bool is_extreme = !is_sum(reduction);
  const Tensors saved{index, is_extreme ? input : Tensor(),
                      is_extreme && includes_base ? base : Tensor()};
  const int first_result = 0;
  Tensor result;
  return differentiable(
      "ReduceRows", {input, base}, {saved, c10::ArrayRef(&first_result, is_extreme ? 1 : 0)},
      [&] {
        return result = reduce_rows(input, index, base, dim, dims, along, mode, kind, includes_base,
                                    check, op);
      },
      [&](const Tensors& t) {
        return Shares({index, mode, span}, base.sym_sizes(), reduction, includes_base, input, base,
                      result)
            .push_forward(t[0], t[1]);
      },
      [=](const Gradient& g) {
        return Shares({g.saved[0], mode, span}, g.as_given[0].sym_sizes(), reduction, includes_base,
                      g.saved[1], g.saved[2], is_extreme ? g.saved[3] : Tensor())
            .pull_back(g);
      });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_reduce_rows(Tensor input, Tensor index, Tensor base, int dim, int dims, "
                   "int? along, int mode, int reduction, bool includes_base, bool check, str op) "
                   "-> Tensor",
                   reduce_rows_kernel, reduce_rows_autograd);
}

}  // namespace torchmask
