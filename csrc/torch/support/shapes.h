// Arithmetic on shapes whose sizes may be symbolic.
#pragma once

#include "operator.h"

namespace torchmask {

using ShapeVector = c10::SymDimVector;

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

}  // namespace torchmask
