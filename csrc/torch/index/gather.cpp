// A gather of rows.
#include "../support/autograd.h"
#include "../support/fill_value.h"
#include "pairs.h"

namespace torchmask {

namespace {

bool is_heavy(uint64_t output_bytes, int64_t indices) {
  using namespace cuda::tuning;
  return output_bytes >= kHeavyGatherBytes && output_bytes / indices >= kHeavyBytesPerIndex;
}

// The dispatcher takes no struct.
template <auto Function>
Tensor with_flat_arguments(const Tensor& input, const Tensor& index, const OptionalTensor& sort,
                           int64_t dim, int64_t dims, OptionalDim along, int64_t mode,
                           const Scalar& fill, bool check, std::string_view op) {
  return Function(input, {index, mode, {dim, dims, along}, or_undefined(sort)}, {op, check}, fill);
}

const Operator<decltype(with_flat_arguments<gather_real>)> gather_op("_gather");

Tensor gather_autograd(const Tensor& input, const Address& at, Caller caller, const Scalar& fill) {
  return differentiable(
      "Gather", input, TensorList{at.index, at.sort},
      [&] { return gather(input, at, caller, fill); },
      [&](const Tensors& t) { return gather(t[0], at, {caller.op}); },
      [mode = at.mode, span = at.span,
       shape = ShapeVector(input.sym_sizes())](const Gradient& g) -> Tensors {
        return {
            scatter(g.of_result(), {g.saved[0], mode, span, g.saved[1]}, shape, {}, {}, {"take"})};
      });
}

}  // namespace

Tensor gather(const Tensor& input, const Address& at, Caller caller, const Scalar& fill) {
  const auto [dim, dims, along] = at.span;
  return gather_op(input, at.index, if_defined(at.sort), dim, dims, along, at.mode, fill,
                   caller.check, caller.op);
}

Tensor gather_real(const Tensor& input, const Address& at, Caller caller, const Scalar& fill) {
  const auto [dim, dims, along] = at.span;
  const Tensor& index = at.index;
  const std::string_view op = caller.op;
  Tensor output =
      allocate(replace_dims(input.sym_sizes(), dim, dims, index.sym_sizes()), input.options());
  if (output.is_meta() || index.numel() == 0) return output;
  const Backend backend(output.device());
  const CheckedIndices checked(backend, index, input.sizes().slice(dim, dims), along,
                               IndexMode(at.mode), caller.check);
  checked.check_not_empty(op);
  const Constant constant = constant_of(fill, input.scalar_type());
  const auto copy = [&](const Indices& indices) {
    gather_into(backend, input, at.span, indices, constant, output);
  };
  // With nothing to copy, the indices must still be in range. Before many bytes, a GPU checks them
  // in a kernel of their own, so that the host waits only for that one.
  if (output.numel() == 0 ||
      (backend.gpu() && checked.indices.fault && is_heavy(output.nbytes(), index.numel()))) {
    checked.check_all(op, [&] { copy(checked.unreported()); });
  } else {
    copy(checked.indices);
    checked.raise_if_bad(op);
  }
  return output;
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_gather(Tensor input, Tensor index, Tensor? sort, int dim, int dims, "
                   "int? along, int mode, Scalar fill, bool check, str op) -> Tensor",
                   with_flat_arguments<gather_real>, with_flat_arguments<gather_autograd>);
}

}  // namespace torchmask
