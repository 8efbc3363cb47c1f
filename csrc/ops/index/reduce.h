// The general reduction, on tensors of shape [outer, rows, inner].
#pragma once

#include "terms.h"

namespace torchmask {

// A row for each member. If `ids` is undefined, member j has row j. The sort is optional.
struct Side {
  Tensor ids, sort;
};

// Each member leads from a source row to a group. A sum's adjoint is the sum over these, reversed.
struct Links {
  Side groups, sources;
  Gate gate;

  Links reversed() const {
    return {
        sources, groups, {gate.by_source, gate.by_group, gate.weights, !gate.result_is_by_group}};
  }
};

// Row g of the result reduces weights[j] * values[:, source j] over the members j of group g, and
// row g of `base` if `includes_base`. A group with no members gets that row, or zeros. `weights`,
// of the values' accumulator, and `base` are optional.
Tensor reduce(const Tensor& values, const Tensor& weights, const Links& links, const SymInt& size,
              Reduction reduction = Reduction::kSum, const Tensor& base = {},
              bool includes_base = false);

// The result of a reduction, or a copy of it if its derivative keeps it, as that of a maximum does.
Tensor free_to_change(const Tensor& result, Reduction reduction);

// Raises unless the name is known, and suits the dtype.
Reduction reduction_named(const char* op, std::string_view name, ScalarType dtype);

}  // namespace torchmask
