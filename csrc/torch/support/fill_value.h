#pragma once

#include "../../kernels/core/element.h"
#include "operator.h"

namespace torchmask {

// A number as an element of `dtype`. Raises if it does not fit.
Constant constant_of(const Scalar& number, ScalarType dtype);

// A fill value, prepared for `data`. It is `number` if the user gave a number, or a CPU scalar that
// needs no derivative. Otherwise it is `tensor`, with the data's dtype and device.
struct FillValue {
  FillValue(const char* op, const char* name, const Scalar& number, const OptionalTensor& tensor,
            const Tensor& data);

  // For ops whose fill value cannot have dims.
  void check_zero_dim(const char* op, const char* name) const;

  Scalar number;
  Tensor tensor;
};

}  // namespace torchmask
