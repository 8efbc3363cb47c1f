#include "shapes.h"

#include <c10/util/accumulate.h>

namespace torchmask {

SymInt product(Shape shape) {
  SymInt result = 1;
  for (const SymInt& size : shape) result *= size;
  return result;
}

at::IntArrayRef concrete(Shape shape) { return C10_AS_INTARRAYREF_SLOW(shape); }

// Where sizes depend on data, this assumes equality and has it checked at run time.
bool equal(const SymInt& a, const SymInt& b) { return a.sym_eq(b).expect_true(__FILE__, __LINE__); }

bool equal(Shape a, Shape b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](const SymInt& x, const SymInt& y) { return equal(x, y); });
}

bool surely_equal(const SymInt& a, const SymInt& b) { return TORCH_GUARD_OR_FALSE(a.sym_eq(b)); }

bool is_surely_contiguous(const Tensor& tensor) {
  return TORCH_GUARD_OR_FALSE(tensor.sym_is_contiguous());
}

ShapeVector replace_dims(Shape shape, int64_t first, int64_t count, Shape replacement) {
  ShapeVector result(shape.begin(), shape.begin() + first);
  result.append(replacement.begin(), replacement.end());
  result.append(shape.begin() + first + count, shape.end());
  return result;
}

ShapeVector broadcast(const char* op, const char* a_name, Shape a, const char* b_name, Shape b) {
  const Shape longer = a.size() >= b.size() ? a : b, shorter = a.size() >= b.size() ? b : a;
  ShapeVector result(longer.begin(), longer.end());
  SymInt* size = result.end() - shorter.size();
  for (const SymInt& other : shorter) {
    if (surely_equal(*size, 1)) *size = other;
    TM_CHECK(surely_equal(other, 1) || equal(*size, other), op, ": ", a_name, " of shape ", a,
             " and ", b_name, " of shape ", b, " do not broadcast");
    ++size;
  }
  return result;
}

void check_broadcasts_to(const char* op, const char* name, const Tensor& tensor, Shape result) {
  const Shape own = tensor.sym_sizes();
  TM_CHECK(equal(broadcast(op, "the result", result, name, own), result), op, ": ", name,
           " of shape ", own, " must broadcast to the result's shape ", result);
}

Tensor expand_to(const Tensor& tensor, Shape shape) {
  if (!tensor.defined()) return tensor;
  const Shape own = tensor.sym_sizes();
  const bool same = std::equal(own.begin(), own.end(), shape.begin(), shape.end(), surely_equal);
  return same ? tensor : tensor.expand_symint(shape);
}

Axis::Axis(at::IntArrayRef shape, int64_t first, int64_t count)
    : outer(c10::multiply_integers(shape.slice(0, first))),
      length(c10::multiply_integers(shape.slice(first, count))),
      inner(c10::multiply_integers(shape.slice(first + count))) {}

}  // namespace torchmask
