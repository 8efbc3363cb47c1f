// Describes tensors in the plain structures that jobs are made of.
#pragma once

#include "../../kernels/core/jobs.h"
#include "operator.h"

namespace torchmask {

// Iteration visits the dims in `order`, outermost first. An empty order is row-major.
Layout layout_of(at::IntArrayRef sizes, at::IntArrayRef strides, at::IntArrayRef order = {});
View view_of(const Tensor& tensor, at::IntArrayRef order = {});
at::DimVector memory_order(const Tensor& tensor);
// For a dtype that the kernels have. A complex number is two real ones.
Number number_of(ScalarType dtype);

// Vectorises a copy: treats adjacent elements of each row as one wider element, of up to 16 bytes,
// as far as every operand's strides and alignment allow.
class Widening {
 public:
  Widening(int element_size, int64_t inner) : element_size_(element_size), inner_(inner) {}

  void allow_for(const View& view);

  int element_size() const { return element_size_ * factor(); }
  int64_t inner() const { return inner_ / factor(); }
  View operator()(View view) const;

 private:
  int factor() const;

  int element_size_;
  int64_t inner_;
  uint64_t multiples_ = 0;  // The OR of all that the factor must divide.
};

}  // namespace torchmask
