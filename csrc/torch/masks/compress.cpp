// The primitives that give one output for each true of a mask.
#include "../index/pairs.h"
#include "../support/autograd.h"
#include "../support/fill_value.h"
#include "primitives.h"

namespace torchmask {

const decltype(positions) positions("_positions");
const decltype(compress) compress("_compress");

namespace {

// Whether to compute the selected rows' indices while the host waits for their count. The list then
// needs room for every row, which is acceptable only if the input is far larger.
bool lists_rows_early(const Tensor& input, const Axis& axis) {
  constexpr int64_t width = cuda::tuning::kEarlyListWidth;
  return input.is_cuda() && axis.inner >= width &&
         int64_t(input.storage().nbytes()) / width >= axis.length;
}

Tensor positions_kernel(const Tensor& packed, Shape shape, OptionalSize size,
                        std::optional<int64_t> fill, bool row_major) {
  const int dims = shape.size();
  TM_CHECK(dims <= job::Positions::kMaxDims, "nonzero: input may have at most ",
           job::Positions::kMaxDims, " dims, but has ", dims);
  if (!size) size = wait_for_count(packed);
  Tensor output = row_major ? allocate({*size, dims}, packed.options())
                            : allocate_columns(*size, dims, packed.options());
  if (output.is_meta() || output.numel() == 0) return output;

  const Backend backend(output.device());
  job::Positions job;
  job.mask = packed_view(packed, product(shape).expect_int());
  job.size = output.size(0);
  job.dims = dims;
  for (int d = 0; d < dims; ++d) job.shape[d] = Divider(shape[d].expect_int());
  job.output = output.data_ptr<int64_t>();
  job.row_stride = output.stride(0);
  job.dim_stride = output.stride(1);
  if (job.mask.numel > 0) backend.run(&job);
  if (fill) {
    const job::Pad pad{
        sizeof(int64_t),   row_major ? 1 : dims,          job.size,  row_major ? dims : 1,
        &job.mask.count(), constant_of(*fill, at::kLong), job.output};
    backend.run(&pad);
  }
  return output;
}

Tensor compress_kernel(const Tensor& input, const Tensor& packed, int64_t dim, int64_t dims,
                       OptionalSize size, const std::optional<Scalar>& fill) {
  Tensor rows;
  const auto list_rows = [&](SymInt length, SymInt room) {
    rows =
        positions_kernel(packed, length, room, fill ? std::optional(kNoRow) : std::nullopt, true);
  };
  if (!size) {
    size = wait_for_count(packed, [&] {
      const Axis axis(input.sizes(), dim, dims);
      if (lists_rows_early(input, axis)) list_rows(axis.length, axis.length);
    });
  }
  Tensor output = allocate(replace_dims(input.sym_sizes(), dim, dims, *size), input.options());
  if (output.is_meta() || output.numel() == 0) return output;

  const Backend backend(output.device());
  const Axis axis(input.sizes(), dim, dims);
  const PackedMask mask = packed_view(packed, axis.length);
  const Constant constant = constant_of(fill.value_or(0), input.scalar_type());
  const View source = view_of(input);
  Widening wide(input.element_size(), axis.inner);
  wide.allow_for(source);

  if (moves_by_tile(axis, wide.inner())) {
    const job::Compress job{wide.element_size(), axis.outer,       output.size(dim), mask,
                            wide(source),        output.data_ptr()};
    const job::Pad pad{job.element_size, job.outer, job.size,  1,
                       &mask.count(),    constant,  job.output};
    if (axis.length > 0) backend.run(&job);
    if (fill) backend.run(&pad);
  } else {
    if (!rows.defined()) list_rows(axis.length, *size);
    Indices indices = resolved_indices(rows, axis.length);
    indices.count = output.size(dim);
    gather_into(backend, input, {dim, dims}, indices, constant, output);
  }
  return output;
}

Tensor compress_autograd(const Tensor& input, const Tensor& packed, int64_t dim, int64_t dims,
                         OptionalSize size, const std::optional<Scalar>& fill) {
  const auto forward = [&] {
    Tensor result = compress(input, packed, dim, dims, size, fill);
    // Spares the tangent a host sync, which it may not support.
    if (!size) size = result.size(dim);
    return result;
  };
  const ShapeVector mask_shape(input.sym_sizes().slice(dim, dims));
  return differentiable(
      "Compress", input, packed, forward,
      [&](const Tensors& t) { return compress(t[0], packed, dim, dims, size, Scalar(0)); },
      [=](const Gradient& g) -> Tensors {
        return {merge(g.of_result(), g.saved[0], {}, 0, dim, mask_shape, kAnyCount, false, false)};
      });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_positions(Tensor packed, SymInt[] shape, SymInt? size, int? fill, "
                   "bool row_major) -> Tensor",
                   positions_kernel);
  define_primitive(library,
                   "_compress(Tensor input, Tensor packed, int dim, int dims, SymInt? size, "
                   "Scalar? fill) -> Tensor",
                   compress_kernel, compress_autograd);
}

}  // namespace torchmask
