// A gather of rows.
#include "../support/autograd.h"
#include "../support/fill_value.h"
#include "grouping.h"
#include "pairs.h"

namespace torchmask {

const decltype(resolve) resolve("_resolve");
const decltype(gather) gather("_gather");

namespace {

bool is_heavy(const Gpu& gpu, uint64_t output_bytes, int64_t indices) {
  const Gpu::Tuning tuning = gpu.tuning();
  return output_bytes >= tuning.heavy_gather_bytes &&
         output_bytes / indices >= tuning.heavy_bytes_per_index;
}

void check_not_empty(const Indices& indices, std::string_view op) {
  TM_CHECK_INDEX(indices.count == 0 || indices.rows > 0 || indices.mode == IndexMode::kFill, op,
                 ": cannot take from an empty axis");
}

Tensor resolve_kernel(const Tensor& index, SymInt length, int64_t mode, bool check,
                      std::string_view op) {
  Tensor rows = allocate(index.sym_sizes(), index.options().dtype(at::kLong));
  if (rows.is_meta() || rows.numel() == 0) return rows;
  const Backend backend(index.device());
  const CheckedIndices checked(backend, index, length.expect_int(), {}, IndexMode(mode), check);
  check_not_empty(checked.indices, op);
  const job::Resolve job{checked.indices, integers_of(rows)};
  backend.run(&job);
  checked.raise_if_bad(op);
  return rows;
}

Tensor gather_autograd(const Tensor& input, const Tensor& index, const OptionalTensor& sort,
                       int64_t dim, int64_t dims, OptionalDim along, int64_t mode,
                       const Scalar& fill, bool check, std::string_view op) {
  return differentiable(
      "Gather", input, TensorList{index, sort.value_or(Tensor())},
      [&] { return gather(input, index, sort, dim, dims, along, mode, fill, check, op); },
      [&](const Tensors& t) {
        return gather(t[0], index, sort, dim, dims, along, mode, 0, false, op);
      },
      [=, shape = ShapeVector(input.sym_sizes())](const Gradient& g) -> Tensors {
        return {sum_rows(g.of_result(), g.saved[0], if_defined(g.saved[1]), {}, shape, dim, dims,
                         along, mode, false, false, "take")};
      });
}

}  // namespace

Tensor gather_kernel(const Tensor& input, const Tensor& index, const OptionalTensor& sort,
                     int64_t dim, int64_t dims, OptionalDim along, int64_t mode, const Scalar& fill,
                     bool check, std::string_view op) {
  Tensor output =
      allocate(replace_dims(input.sym_sizes(), dim, dims, index.sym_sizes()), input.options());
  if (output.is_meta() || index.numel() == 0) return output;
  const Backend backend(output.device());
  const CheckedIndices checked(backend, index, input.sizes().slice(dim, dims), along,
                               IndexMode(mode), check);
  check_not_empty(checked.indices, op);
  const Axis axis(input.sizes(), dim, dims);
  const Constant constant = constant_of(fill, input.scalar_type());
  const Order order(sort.value_or(Tensor()), axis.length);
  const auto copy = [&](const Indices& indices) {
    gather_into(backend, input, {dim, dims, along}, indices, constant, output, order.members);
  };
  // With nothing to copy, the indices must still be in range. Before many bytes, a GPU checks them
  // in a kernel of their own, so that the host waits only for that one.
  if (output.numel() == 0 || (backend.gpu() && checked.indices.fault &&
                              is_heavy(*backend.gpu(), output.nbytes(), index.numel()))) {
    checked.check_all(op, [&] { copy(checked.unreported()); });
  } else {
    copy(checked.indices);
    checked.raise_if_bad(op);
  }
  return output;
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_resolve(Tensor index, SymInt length, int mode, bool check, str op) -> Tensor",
                   resolve_kernel);
  define_primitive(library,
                   "_gather(Tensor input, Tensor index, Tensor? sort, int dim, int dims, "
                   "int? along, int mode, Scalar fill, bool check, str op) -> Tensor",
                   gather_kernel, gather_autograd);
}

}  // namespace torchmask
