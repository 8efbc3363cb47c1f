// Between tensors and the plain structures that jobs are made of.
#pragma once

#include "../../core/jobs.h"
#include "operator.h"

namespace torchmask {

using ShapeVector = c10::SymDimVector;

// Shapes.

SymInt product(Shape shape);
at::IntArrayRef concrete(Shape shape);
bool equal(const SymInt& a, const SymInt& b);
bool equal(Shape a, Shape b);
// For a size that may depend on data: false where the answer is unknown.
bool surely_equal(const SymInt& a, const SymInt& b);
bool is_surely_contiguous(const Tensor& tensor);

// `shape` with `count` dims from `first` replaced.
ShapeVector replace_dims(Shape shape, int64_t first, int64_t count, Shape replacement);
ShapeVector broadcast(const char* op, const char* a_name, Shape a, const char* b_name, Shape b);
void check_broadcasts_to(const char* op, const char* name, const Tensor& tensor, Shape result);
Tensor expand_to(const Tensor& tensor, Shape shape);

// A shape seen as [outer, length, inner], where `length` covers `count` dims from `first`.
struct Axis {
  Axis(at::IntArrayRef shape, int64_t first, int64_t count);
  int64_t outer, length, inner;
};

// Checks.

void check_dense(const char* op, const char* name, const Tensor& tensor);
void check_same_device(const char* op, const char* name, const Tensor& tensor, const Tensor& input);

// Memory.

Tensor allocate(Shape shape, const at::TensorOptions& options);
// A matrix with strides (1, rows).
Tensor allocate_columns(const SymInt& rows, int64_t columns, const at::TensorOptions& options);
// With the strides that torch gives to the result of an elementwise op on `model`.
Tensor allocate_like(const Tensor& model, ScalarType dtype);
Tensor expanded_zeros(Shape shape, const at::TensorOptions& options);
bool share_memory(const Tensor& a, const Tensor& b);

// Views.

// The walk visits dims in `order`, outermost first; an empty order is row-major.
Layout layout_of(at::IntArrayRef sizes, at::IntArrayRef strides, at::IntArrayRef order = {});
View view_of(const Tensor& tensor, at::IntArrayRef order = {});
at::DimVector memory_order(const Tensor& tensor);
Real real_of(ScalarType dtype);

// Joins adjacent elements of each row into wider ones, of up to 16 bytes, as far as every operand's
// strides and alignment allow.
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
