// Allocation of results, for real and meta tensors alike.
#pragma once

#include "operator.h"

namespace torchmask {

Tensor allocate(Shape shape, const at::TensorOptions& options);
// A matrix with strides (1, rows).
Tensor allocate_columns(const SymInt& rows, int64_t columns, const at::TensorOptions& options);
// With the strides that torch gives to the result of an elementwise op on `model`.
Tensor allocate_like(const Tensor& model, ScalarType dtype);
Tensor expanded_zeros(Shape shape, const at::TensorOptions& options);
// `tensor.to(options)`, with no host sync where that is from the CPU to a GPU.
Tensor convert(const Tensor& tensor, const at::TensorOptions& options);
bool share_memory(const Tensor& a, const Tensor& b);

}  // namespace torchmask
