// Checks of the tensors that users pass. Errors name the function `op` and the argument.
#pragma once

#include "operator.h"

namespace torchmask {

void check_dense(const char* op, const char* name, const Tensor& tensor);
// Dense, and of one of the four floating dtypes that kernels do arithmetic in.
void check_real(const char* op, const char* name, const Tensor& tensor);
void check_same_device(const char* op, const char* name, const Tensor& tensor, const Tensor& input);

// For sizes that the user asks for. Their product may be at most 2^48, which no memory holds.
void check_sizes(const char* op, const char* name, Shape sizes);

}  // namespace torchmask
