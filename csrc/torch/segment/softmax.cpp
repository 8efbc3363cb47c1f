// A softmax over the members of each group.
#include "../support/autograd.h"
#include "products.h"

namespace torchmask {
namespace {

Tensor softmax_kernel(const Tensor& given, const Tensor& ids, const Tensor& sort, SymInt size) {
  Tensor output = allocate(given.sym_sizes(), given.options());
  if (output.is_meta() || output.numel() == 0) return output;
  const int64_t members = output.size(0), inner = output.size(1), groups = size.expect_int();
  if (groups == 0) return output.zero_();
  const Backend backend(output.device());
  const Ends ends = Edges{{ids, sort}}.narrowed(members, groups).groups;
  const SegmentPlan plan(backend, ends.ids, ends.sort, groups);
  const Tensor by_group = allocate({groups, inner}, output.options());
  const auto step = [&](const Tensor& input, Reduction reduction, message::Kind then) {
    Terms(input.scalar_type(), 1, inner, input).spmm(backend, plan, reduction, {}, false, by_group);
    Terms terms(input.scalar_type(), 1, inner, {}, {{}, ends, {then, {}, by_group, input}});
    const job::WriteTerms job{terms.each_member(members, 0, groups, output)};
    backend.run(&job);
  };
  step(given.contiguous(), Reduction::kMax, message::kExpOfDifference);
  step(output, Reduction::kSum, message::kQuotient);
  return output;
}

const Operator<decltype(softmax_kernel)> softmax_op("_segment_softmax");

// The Jacobian is symmetric, so this serves both modes.
Tensor times_jacobian(const Tensor& vector, const Tensor& result, const Ends& groups,
                      const SymInt& size) {
  const Tensor products = result.mul(vector);
  const Tensor sums = spmm(products.unsqueeze(0), {}, {groups}, size);
  return products.addcmul(result, spmm(sums, {}, {{}, groups}, result.sym_size(0)).squeeze(0), -1);
}

Tensor softmax_autograd(const Tensor& scores, const Tensor& ids, const Tensor& sort, SymInt size) {
  const int first_result = 0;
  Tensor result;
  return differentiable(
      "SegmentSoftmax", scores, {{ids, sort}, first_result},
      [&] { return result = softmax_op(scores, ids, sort, size); },
      [&](const Tensors& t) { return times_jacobian(t[0], result, {ids, sort}, size); },
      [=](const Gradient& g) -> Tensors {
        return {times_jacobian(g.of_result(), g.saved[2], {g.saved[0], g.saved[1]}, size)};
      });
}

}  // namespace

Tensor segment_softmax(const Tensor& scores, const Ends& groups, const SymInt& size) {
  return softmax_op(scores, groups.ids, groups.sort, size);
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(
      library, "_segment_softmax(Tensor scores, Tensor ids, Tensor sort, SymInt size) -> Tensor",
      softmax_kernel, softmax_autograd);
}

}  // namespace torchmask
