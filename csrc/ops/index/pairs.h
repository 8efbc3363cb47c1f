// The jobs over Pairs, on real tensors of any strides. The members have the table's shape, with
// that of the index in place of the dims that it runs over.
#pragma once

#include "index.h"

namespace torchmask {

// The dims go in the members' order, or in the order of the table's memory. The dims that stand for
// the table's axis keep their order among themselves, so a sum adds its terms in the order of the
// indices.
Pairs pairs_of(const Tensor& table, const Span& span, const Indices& indices, const Tensor& members,
               bool in_table_order);

// members = table[index], or `fill` where there is no row. The members are contiguous. Whole rows
// of a contiguous table go to job::Gather, which takes `order`.
void gather_into(const Backend& backend, const Tensor& table, const Span& span,
                 const Indices& indices, const Constant& fill, const Tensor& members,
                 Integers order = {});

// table[index] = members. Where several members name one row, any may win.
void put_pairs(const Backend& backend, const Tensor& table, const Span& span,
               const Indices& indices, const Tensor& members);

// As job::KeepLast, for at least one id.
void keep_last(const Backend& backend, const Tensor& ids, int64_t size, const Tensor& output,
               const Tensor& last = {});

// As job::FoldPairs.
void fold_pairs(const Backend& backend, const Tensor& table, const Span& span,
                const Indices& indices, const Tensor& members, Reduction reduction);

}  // namespace torchmask
