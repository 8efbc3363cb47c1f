// The primitive that spreads values over the trues of masks.
#include <ATen/LegacyVmapTransforms.h>

#include "../index/pairs.h"
#include "../index/scatter_into.h"
#include "../support/autograd.h"
#include "../support/fill_value.h"
#include "../support/in_place.h"
#include "primitives.h"

namespace torchmask {

const decltype(merge) merge("_merge");

namespace {

bool is_one_value(const Tensor& tensor) {
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1 && tensor.stride(d) != 0) return false;
  }
  return tensor.numel() > 1;
}

// Single elements are added in the tile kernel. Rows are a reduction with one member to a group.
bool adds_by_tile(const Axis& axis, ScalarType dtype) {
  return moves_by_tile(axis, axis.inner) && reduced_as(dtype) == dtype && !at::isComplexType(dtype);
}

// The rows of the first `count` trues, with kNoRow for each that is missing. A reduction is faster
// on narrow ids.
Tensor list_rows(const Tensor& packed, const Axis& axis, int64_t count, bool adds) {
  const Tensor rows = positions(packed, SymInt(axis.length), count, kNoRow, true);
  return adds ? rows.to(id_dtype(count, axis.length)) : rows;
}

void add_rows(const Backend& backend, const Tensor& values, const Tensor& rows, const Tensor& base,
              const Axis& axis, const Tensor& output) {
  Terms(output.scalar_type(), axis.outer, axis.inner, values)
      .spmm(backend, SegmentPlan::of_distinct(rows, axis.length), Reduction::kSum, base, true,
            output);
}

void run_addition(const Backend& backend, const Tensor& values, const Tensor& packed, Tensor base,
                  int64_t dim, const Axis& axis, const Tensor& output) {
  const ScalarType dtype = output.scalar_type();
  if (!adds_by_tile(axis, dtype))
    return add_rows(backend, values, list_rows(packed, axis, values.size(dim), true), base, axis,
                    output);
  if (!base.is_contiguous()) base = output.copy_(base);
  const Tensor terms = is_one_value(values) ? values : values.contiguous();
  job::Merge job{static_cast<int>(output.element_size()),
                 axis.outer,
                 1,
                 {},
                 {view_of(base)},
                 output.data_ptr(),
                 /*adds=*/true,
                 number_of(dtype)};
  job.sources[0] = {packed_view(packed, axis.length), terms.const_data_ptr(), terms.size(dim),
                    is_one_value(terms)};
  backend.run(&job);
}

// Each job after the first works in place on the output.
void run_merge(const Backend& backend, TensorList given, const Tensor& packed, const Tensor& base,
               const Scalar& fill, int64_t dim, int64_t dims, bool adds, const Tensor& output) {
  if (output.numel() == 0) return;
  const Axis axis(output.sizes(), dim, dims);
  if (adds) return run_addition(backend, given[0], packed, base, dim, axis, output);
  Widening wide(output.element_size(), axis.inner);
  wide.allow_for(view_of(base));
  wide.allow_for(view_of(output));
  Tensors values;
  bool repeats_a_slice = false;  // Only a gather can read that as it is.
  for (const Tensor& tensor : given) {
    const bool repeats = tensor.size(dim) > 1 && tensor.stride(dim) == 0;
    repeats_a_slice |= repeats && !is_one_value(tensor);
    values.push_back(repeats || is_one_value(tensor) ? tensor : tensor.contiguous());
    wide.allow_for(view_of(values.back()));
  }
  job::Background background{wide(view_of(base)), constant_of(fill, output.scalar_type())};

  const bool by_tile = moves_by_tile(axis, wide.inner()) && !repeats_a_slice;
  const int64_t masks = values.size(), batch = by_tile ? job::Merge::kMaxSources : 1;
  for (int64_t first = 0; first < masks; first += batch) {
    if (by_tile) {
      job::Merge job{wide.element_size(), axis.outer,       overlap(first, batch, masks), {},
                     background,          output.data_ptr()};
      for (int s = 0; s < job.count; ++s) {
        const Tensor& source = values[first + s];
        job.sources[s] = {packed_view(packed, axis.length, first + s), source.const_data_ptr(),
                          source.size(dim), is_one_value(source)};
      }
      backend.run(&job);
    } else {
      const Tensor rows = allocate(SymInt(axis.length), packed.options());
      const job::CountBefore count_before{
          packed_view(packed, axis.length, first), {}, rows.data_ptr<int64_t>()};
      const job::Gather gather{wide.element_size(),
                               axis.outer,
                               wide.inner(),
                               resolved_indices(rows, values[first].size(dim)),
                               wide(view_of(values[first])),
                               background,
                               output.data_ptr()};
      backend.run(&count_before);
      backend.run(&gather);
    }
    background.view = wide(view_of(output));
  }
}

Tensor merge_kernel(TensorList values, const Tensor& packed, const OptionalTensor& base,
                    const Scalar& fill, int64_t dim, Shape mask_shape, int64_t rule, bool check,
                    bool adds) {
  Tensor output =
      allocate(replace_dims(values[0].sym_sizes(), dim, 1, mask_shape), values[0].options());
  if (output.is_meta()) return output;
  const Backend backend(output.device());
  // A merge stays in bounds whatever the counts, and on an error nobody sees its output.
  enforce_counts(backend, values, packed, dim, concrete(mask_shape), CountRule(rule), check, [&] {
    run_merge(backend, values, packed, base.value_or(Tensor()), fill, dim, mask_shape.size(), adds,
              output);
  });
  return output;
}

template <class Forward>
Tensor with_derivatives(TensorList values, const Tensor& packed, const Tensor& base, int64_t dim,
                        Shape mask_shape, int64_t rule, bool adds, const Forward& forward) {
  Tensors inputs{base};
  ShapeVector sizes;
  for (const Tensor& tensor : values) {
    inputs.push_back(tensor);
    sizes.push_back(tensor.sym_size(dim));
  }
  const auto pullback = [=, shape = ShapeVector(mask_shape)](const Gradient& g) {
    const Tensor grad = g.of_result(), all = g.saved[0];
    const int64_t masks = sizes.size(), dims = shape.size();
    const SymInt words = PackedMask::buffer_size(product(shape));
    Tensors grads(1 + masks);
    if (g.wanted[0] && adds) {
      grads[0] = grad;
    } else if (g.wanted[0] && masks == 1 &&
               rule != kAnyCount) {  // Then every true was overwritten.
      ShapeVector broadcast_shape = shape;
      broadcast_shape.append(grad.dim() - dim - dims, 1);
      grads[0] = fill(grad, all, broadcast_shape, 0, {}, false);
    } else if (g.wanted[0]) {
      Tensors zeros;
      for (const SymInt& size : sizes) {
        zeros.push_back(
            expanded_zeros(replace_dims(grad.sym_sizes(), dim, dims, size), grad.options()));
      }
      grads[0] = merge(zeros, all, grad, 0, dim, shape, kAnyCount, false, false);
    }
    for (int64_t k = 0; k < masks; ++k) {
      if (!g.wanted[1 + k]) continue;
      const Tensor own = masks == 1 ? all : all.narrow_symint(0, words * k, words);
      grads[1 + k] = compress(grad, own, dim, dims, sizes[k], Scalar(0));
    }
    return grads;
  };
  return differentiable(
      "Merge", inputs, packed, forward,
      [&](const Tensors& t) {
        return merge(TensorList(t).slice(1), packed, if_defined(t[0]), 0, dim, mask_shape,
                     kAnyCount, false, adds);
      },
      pullback);
}

Tensor merge_autograd(TensorList values, const Tensor& packed, const OptionalTensor& base,
                      const Scalar& fill, int64_t dim, Shape mask_shape, int64_t rule, bool check,
                      bool adds) {
  return with_derivatives(
      values, packed, base.value_or(Tensor()), dim, mask_shape, rule, adds,
      [&] { return merge(values, packed, base, fill, dim, mask_shape, rule, check, adds); });
}

// Vectorised Jacobians use autograd's own vmap, which loops over any op without a list argument.
Tensor merge_batched(TensorList values, const Tensor& packed, const OptionalTensor& base,
                     const Scalar& fill, int64_t dim, Shape mask_shape, int64_t rule, bool check,
                     bool adds) {
  Tensors data = values.vec();
  if (base) data.push_back(*base);
  const auto physical = at::MultiBatchVmapTransform::logicalToPhysical(data);
  for (size_t k = 0; k < data.size(); ++k) data[k] = physical[k].tensor();
  return physical[0].getPhysicalToLogicalMap().apply(
      merge(TensorList(data).slice(0, values.size()), packed, base ? data.back() : base, fill,
            physical[0].getPhysicalDim(dim), mask_shape, rule, check, adds));
}

}  // namespace

void merge_in_place(const Tensor& target, const Tensor& values, const Tensor& packed, int64_t dim,
                    Shape mask_shape, CountRule rule, bool check, bool adds) {
  with_derivatives(values, packed, target, dim, mask_shape, rule, adds, [&] {
    const Backend backend(target.device());
    const int64_t dims = mask_shape.size();
    const Axis axis(target.sizes(), dim, dims);
    const ScalarType dtype = target.scalar_type();
    const bool by_tile = target.is_contiguous() &&
                         (adds ? adds_by_tile(axis, dtype) : moves_by_tile(axis, axis.inner));
    // Otherwise it is a scatter, whose time goes by the values and not by the target.
    const int64_t count =
        lesser(values.size(dim), backend.gpu() ? axis.length : wait_for_count(packed));
    Tensor rows;
    enforce_counts(backend, values, packed, dim, concrete(mask_shape), rule, check, [&] {
      if (!by_tile && target.numel() > 0) rows = list_rows(packed, axis, count, adds);
    });
    mark_changed(target);
    if (!rows.defined()) {
      run_merge(backend, values, packed, target, 0, dim, dims, adds, target);
    } else if (const Tensor used = values.narrow(dim, 0, count); !adds) {
      put_pairs(backend, target, {dim, dims}, resolved_indices(rows, axis.length), used);
    } else if (target.is_contiguous() && reduced_as(dtype) == dtype) {
      add_rows(backend, used, rows, target, axis, target);
    } else {
      scatter_into(target, target, used, {rows, kResolved, {dim, dims}}, {}, {"masked_put_"});
    }
    return target;
  });
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_merge(Tensor[] values, Tensor packed, Tensor? base, Scalar fill, int dim, "
                   "SymInt[] mask_shape, int rule, bool check, bool adds) -> Tensor",
                   merge_kernel, merge_autograd);
  library.impl("_merge", torch::dispatch(c10::DispatchKey::Batched, merge_batched));
}

}  // namespace torchmask
