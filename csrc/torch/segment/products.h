// SpMM and SDDMM, each of which is a gradient of the other. Rows are [outer, rows, inner], and a
// row's inner elements are split evenly among its heads.
#pragma once

#include "terms.h"

namespace torchmask {

// How the terms of a group become its row. A group with none gets that of the base, or zeros.
struct Combination {
  Reduction reduction = Reduction::kSum;
  bool includes_base = true;  // Whether the base's row, if there is a base, is one more term.
};

// Row g of the result combines the messages of the members j of group g, whose values are
// weights[j, head] * values[:, source j, head]. The weights are optional, and are accumulators.
Tensor spmm(const Tensor& values, const Tensor& weights, const Edges& edges, const SymInt& size,
            Reduction reduction = Reduction::kSum);

// GINE's message: the sum of relu(values[0, source j] + addends[0, j]). It saves a bit an element.
Tensor spmm_relu(const Tensor& values, const Tensor& addends, const Edges& edges,
                 const SymInt& size);

// For each element of the result, the number of terms that the edges' TieMask lets pass, in
// accumulators.
Tensor count_ties(Edges edges, const SymInt& size);

// For each member and head, the dot product of by_group[0, its group] and by_source[0, its source],
// in accumulators.
Tensor sddmm(const Tensor& by_group, const Tensor& by_source, const Edges& edges,
             const SymInt& heads);

// GATv2's scores: the same of `vector`, a row, and leaky_relu(by_group + by_source).
Tensor additive_scores(const Tensor& by_group, const Tensor& by_source, const Tensor& vector,
                       const Edges& edges, const SymInt& heads, double negative_slope);

// Of [members, inner] floats or doubles.
Tensor segment_softmax(const Tensor& scores, const Ends& groups, const SymInt& size);

// A row of ones, repeated to the shape of `rows`.
Tensor ones_like_rows(const Tensor& rows);

// The result of a reduction, or a copy of it if its derivative keeps it, as that of a maximum does.
Tensor free_to_change(const Tensor& result, Reduction reduction);

// Raises unless the name is known, and suits the dtype.
Reduction reduction_named(const char* op, std::string_view name, ScalarType dtype);

}  // namespace torchmask
