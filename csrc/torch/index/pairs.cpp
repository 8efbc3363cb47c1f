#include "pairs.h"

namespace torchmask {
namespace {

// As Widening does for Views. Returns the size of the wider element.
int widen(Pairs& pairs, int element_size) {
  const Offsets<> step = pairs.strides[0];
  if (step.index != 0 || step.member != 1 || step.table != 1) return element_size;
  c10::SmallVector<int64_t*, 16> strides;
  for (int d = 1; d < pairs.ndim; ++d)
    strides.append({&pairs.strides[d].member, &pairs.strides[d].table});
  for (int d = 0; d < pairs.axis.ndim && pairs.indices.axis.value() > 1; ++d)
    strides.push_back(&pairs.axis.strides[d]);

  uint64_t multiples = pairs.sizes[0].value() | 16 / element_size;
  for (void* data : {pairs.members, pairs.table})
    multiples |= reinterpret_cast<uintptr_t>(data) / element_size;
  for (const int64_t* stride : strides) multiples |= *stride;
  const int factor = multiples & -multiples;

  for (int64_t* stride : strides) *stride /= factor;
  pairs.sizes[0] = Divider(pairs.sizes[0].value() / factor);
  pairs.numel /= factor;
  if (pairs.sizes[0].value() == 1 && pairs.ndim > 1) {  // Each row has become one element.
    std::copy_n(pairs.sizes + 1, --pairs.ndim, pairs.sizes);
    std::copy_n(pairs.strides + 1, pairs.ndim, pairs.strides);
  }
  return element_size * factor;
}

// The dims go in the members' order, or in the order of the table's memory. The dims that stand for
// the table's axis keep their order among themselves, so a sum adds its terms in the order of the
// indices.
Pairs pairs_of(const Tensor& table, const Span& span, const Indices& indices, const Tensor& members,
               bool in_table_order) {
  struct Dim {
    int64_t size;
    Offsets<> strides;
  };
  const auto [dim, dims, along] = span;
  const int64_t extra_dims = members.dim() - table.dim(), index_end = dim + dims + extra_dims;
  const int64_t axis_dim = dim + along.value_or(0), axis_dims = along ? 1 : dims;

  Pairs pairs;
  pairs.indices = indices;
  pairs.axis = layout_of(table.sizes().slice(axis_dim, axis_dims),
                         table.strides().slice(axis_dim, axis_dims));
  pairs.members = const_cast<void*>(members.const_data_ptr());
  pairs.table = const_cast<void*>(table.const_data_ptr());

  c10::SmallVector<Dim, 8> innermost_first;
  int64_t index_stride = 1;
  for (int64_t d = members.dim() - 1; d >= 0; --d) {
    const bool is_indexed = d >= dim && d < index_end;
    const bool stands_for_axis = along ? d == axis_dim : is_indexed;
    innermost_first.push_back(
        {members.size(d),
         {is_indexed ? index_stride : 0, members.stride(d),
          stands_for_axis ? 0 : table.stride(d < index_end ? d : d - extra_dims)}});
    if (is_indexed) index_stride *= members.size(d);
  }
  TORCH_INTERNAL_ASSERT(index_stride == indices.count);
  if (in_table_order && !table.is_contiguous()) {
    const auto rank = [&](const Dim& d) {
      return d.strides.table ? d.strides.table : pairs.axis.strides[0];
    };
    std::stable_sort(innermost_first.begin(), innermost_first.end(),
                     [&](const Dim& a, const Dim& b) { return rank(a) < rank(b); });
  }
  for (const Dim& d : innermost_first) {
    TM_CHECK(pairs.add_outer_dim(d.size, d.strides), "torchmask: shape ", members.sizes(),
             " has more than 2^", Pairs::kMaxDims, " elements");
  }
  if (pairs.ndim == 0) pairs.sizes[pairs.ndim++] = Divider(1);
  return pairs;
}

void copy_pairs(const Backend& backend, const Tensor& table, const Span& span,
                const Indices& indices, const Constant& fill, const Tensor& members,
                bool to_table) {
  job::CopyPairs job{pairs_of(table, span, indices, members, to_table), 0, to_table, fill};
  job.element_size = widen(job.pairs, table.element_size());
  backend.run(&job);
}

}  // namespace

void gather_into(const Backend& backend, const Tensor& table, const Span& span,
                 const Indices& indices, const Constant& fill, const Tensor& members) {
  if (members.numel() == 0) return;
  const Axis axis(table.sizes(), span.dim, span.dims);
  const bool is_wide = axis.inner * table.element_size() >= job::Gather::kWideRowBytes;
  if (!table.is_contiguous() || (indices.aligned && !is_wide))
    return copy_pairs(backend, table, span, indices, fill, members, /*to_table=*/false);
  copy_rows_by(backend, table, axis, indices, members, fill);
}

void put_pairs(const Backend& backend, const Tensor& table, const Span& span,
               const Indices& indices, const Tensor& members) {
  if (members.numel() > 0)
    copy_pairs(backend, table, span, indices, {}, members, /*to_table=*/true);
}

void scatter_pairs(const Backend& backend, const Tensor& table, const Span& span,
                   const Indices& indices, const Tensor& members, Reduction reduction) {
  if (members.numel() == 0) return;
  const job::Scatter job{pairs_of(table, span, indices, members, /*in_table_order=*/true),
                         number_of(members.scalar_type()), reduction};
  backend.run(&job);
}

}  // namespace torchmask
