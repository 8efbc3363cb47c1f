#pragma once

#include "../../core/element.h"
#include "operator.h"

namespace torchmask {

// A number as an element of `dtype`. Raises if it does not fit.
Constant constant_of(const Scalar& number, ScalarType dtype);

// A fill value as the user gave it, made ready for `data`: a number if it is one, or is a CPU
// scalar that needs no derivative; else a tensor of the data's dtype and device.
struct FillValue {
  FillValue(const char* op, const char* name, const Scalar& number, const OptionalTensor& tensor,
            const Tensor& data);

  // For ops that take no larger tensor.
  void check_zero_dim(const char* op, const char* name) const;

  Scalar number;
  Tensor tensor;
};

}  // namespace torchmask
