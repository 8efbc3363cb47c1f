// A gather of rows, and its adjoint.
#include <ATen/Context.h>

#include "../support/autograd.h"
#include "../support/fill_value.h"
#include "primitives.h"

namespace torchmask {

const decltype(resolve) resolve("_resolve");
const decltype(gather) gather("_gather");
const decltype(sum_rows) sum_rows("_sum_rows");

namespace {

bool is_heavy(const Gpu& gpu, uint64_t output_bytes, int64_t indices) {
  const Gpu::Tuning tuning = gpu.tuning();
  return output_bytes >= tuning.heavy_gather_bytes &&
         output_bytes / indices >= tuning.heavy_bytes_per_index;
}

// Runs the job that `make_job` builds from the indices, and raises for any that is out of range.
// Before a job that writes many bytes, a GPU checks the indices in a kernel of their own, so that
// the host waits only for that one.
template <class MakeJob>
void run_indexed(const Tensor& index, int64_t length, IndexMode mode, bool check,
                 std::string_view op, uint64_t output_bytes, const MakeJob& make_job) {
  if (index.numel() == 0) return;
  TORCH_CHECK_INDEX(length > 0 || mode == IndexMode::kFill, op, ": cannot take from an empty axis");
  const Backend backend(index.device());
  const CheckedIndices checked(backend, index, length, mode, check);
  const auto run = [&](const auto& job) { backend.run(&job); };
  std::optional<std::string> bad;
  if (backend.gpu() && checked.indices.fault &&
      is_heavy(*backend.gpu(), output_bytes, index.numel())) {
    const Tensor rows = allocate(index.sym_sizes(), index.options().dtype(at::kLong));
    run(job::Resolve{checked.indices, rows.data_ptr<int64_t>()});
    bad = checked.find_bad_index([&] { run(make_job(resolved_indices(rows, length))); });
  } else {
    run(make_job(checked.indices));
    bad = checked.find_bad_index();
  }
  TORCH_CHECK_INDEX(!bad, op, ": index ", *bad, " is out of range for an axis of length ", length);
}

Tensor resolve_kernel(const Tensor& index, SymInt length, int64_t mode, bool check,
                      std::string_view op) {
  Tensor rows = allocate(index.sym_sizes(), index.options().dtype(at::kLong));
  if (rows.is_meta()) return rows;
  run_indexed(
      index, length.expect_int(), IndexMode(mode), check, op, rows.nbytes(),
      [&](const Indices& indices) { return job::Resolve{indices, rows.data_ptr<int64_t>()}; });
  return rows;
}

Tensor gather_autograd(const Tensor& input, const Tensor& index, int64_t dim, int64_t dims,
                       int64_t mode, const Scalar& fill, bool check, std::string_view op) {
  return differentiable(
      "Gather", input, index,
      [&] { return gather(input, index, dim, dims, mode, fill, check, op); },
      [&](const Tensors& t) { return gather(t[0], index, dim, dims, mode, 0, false, op); },
      [=, shape = ShapeVector(input.sym_sizes())](const Gradient& g) -> Tensors {
        return {sum_rows(g.of_result(), g.saved[0], shape, dim, dims, mode, false)};
      });
}

Tensor sum_rows_kernel(const Tensor& input, const Tensor& index, Shape shape, int64_t dim,
                       int64_t dims, int64_t mode, bool deterministic) {
  if (!input.is_meta() && input.element_size() == 1) {  // float8 has no arithmetic of its own.
    return sum_rows_kernel(input.to(at::kFloat), index, shape, dim, dims, mode, deterministic)
        .to(input.scalar_type());
  }
  Tensor output = allocate(shape, input.options());
  if (output.is_meta() || output.numel() == 0) return output;
  const Backend backend(output.device());
  const Axis axis(output.sizes(), dim, dims);
  const Tensor terms = input.contiguous();
  const CheckedIndices checked(backend, index, axis.length, IndexMode(mode), /*check=*/false);
  const job::SumRows job{real_of(c10::toRealValueType(input.scalar_type())),
                         axis.outer,
                         axis.inner * (input.is_complex() ? 2 : 1),
                         checked.indices,
                         deterministic || at::globalContext().deterministicAlgorithms(),
                         terms.const_data_ptr(),
                         output.data_ptr()};
  backend.run(&job);
  return output;
}

Tensor sum_rows_autograd(const Tensor& input, const Tensor& index, Shape shape, int64_t dim,
                         int64_t dims, int64_t mode, bool deterministic) {
  const auto sum = [&](const Tensor& terms) {
    return sum_rows(terms, index, shape, dim, dims, mode, deterministic);
  };
  return differentiable(
      "SumRows", input, index, [&] { return sum(input); },
      [&](const Tensors& t) { return sum(t[0]); },
      [=](const Gradient& g) -> Tensors {
        return {gather(g.of_result(), g.saved[0], dim, dims, mode, 0, false, "take")};
      });
}

}  // namespace

Tensor gather_kernel(const Tensor& input, const Tensor& index, int64_t dim, int64_t dims,
                     int64_t mode, const Scalar& fill, bool check, std::string_view op) {
  Tensor output =
      allocate(replace_dims(input.sym_sizes(), dim, dims, index.sym_sizes()), input.options());
  if (output.is_meta()) return output;
  const Axis axis(input.sizes(), dim, dims);
  if (output.numel() == 0) {  // With nothing to copy, the indices must still be in range.
    resolve_kernel(index, axis.length, mode, check, op);
    return output;
  }
  const View source = view_of(input);
  Widening wide(input.element_size(), axis.inner);
  wide.allow_for(source);
  run_indexed(
      index, axis.length, IndexMode(mode), check, op, output.nbytes(), [&](const Indices& indices) {
        return job::Gather{wide.element_size(), axis.outer,
                           wide.inner(),        indices,
                           wide(source),        {{}, constant_of(fill, input.scalar_type())},
                           output.data_ptr()};
      });
  return output;
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_resolve(Tensor index, SymInt length, int mode, bool check, str op) -> Tensor",
                   resolve_kernel);
  define_primitive(library,
                   "_gather(Tensor input, Tensor index, int dim, int dims, int mode, Scalar fill, "
                   "bool check, str op) -> Tensor",
                   gather_kernel, gather_autograd);
  define_primitive(
      library,
      "_sum_rows(Tensor input, Tensor index, SymInt[] shape, int dim, int dims, int mode, "
      "bool deterministic) -> Tensor",
      sum_rows_kernel, sum_rows_autograd);
}

}  // namespace torchmask
