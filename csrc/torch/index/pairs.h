// The jobs over Pairs, on real tensors of any strides. The members have the table's shape, with
// that of the index in place of the dims that it runs over.
#pragma once

#include "primitives.h"

namespace torchmask {

// members = table[index], or `fill` where there is no row. The members are contiguous. Whole rows
// of a contiguous table go to job::Gather.
void gather_into(const Backend& backend, const Tensor& table, const Span& span,
                 const Indices& indices, const Constant& fill, const Tensor& members);

// table[index] = members. Where several members name one row, any may win.
void put_pairs(const Backend& backend, const Tensor& table, const Span& span,
               const Indices& indices, const Tensor& members);

// As job::Scatter.
void scatter_pairs(const Backend& backend, const Tensor& table, const Span& span,
                   const Indices& indices, const Tensor& members, Reduction reduction);

}  // namespace torchmask
