#include "fill_value.h"

#include "autograd.h"
#include "checks.h"
#include "memory.h"

namespace torchmask {
namespace {

template <class T>
Constant repeat(const T& element) {
  Constant constant;
  for (size_t byte = 0; byte < sizeof constant; byte += sizeof(T)) {
    memcpy(reinterpret_cast<char*>(&constant) + byte, &element, sizeof(T));
  }
  return constant;
}

}  // namespace

Constant constant_of(const Scalar& number, ScalarType dtype) {
  if (number.isIntegral(/*includeBool=*/true) && number.toDouble() == 0) return {0, 0};
  switch (dtype) {
#define TM_CASE(Type, Name) \
  case ScalarType::Name:    \
    return repeat(number.to<Type>());
    AT_FORALL_SCALAR_TYPES_WITH_COMPLEX(TM_CASE)
    TM_CASE(uint16_t, UInt16)
    TM_CASE(uint32_t, UInt32)
    TM_CASE(uint64_t, UInt64)
#undef TM_CASE
    default:
      TM_CHECK(false, "no number but 0 converts to ", dtype);
  }
}

FillValue::FillValue(const char* op, const char* name, const Scalar& given,
                     const OptionalTensor& given_tensor, const Tensor& data)
    : number(given) {
  if (given_tensor) {
    const Tensor& value = *given_tensor;
    check_dense(op, name, value);
    const bool readable = value.is_cpu() && value.dim() == 0 && has_real_data(value);
    if (readable) number = value.item();
    if (!readable || requires_grad(value) || has_tangent(value)) {
      TM_CHECK(data.is_complex() || !value.is_complex(), op, ": ", name,
               " is complex, but the data has dtype ", data.scalar_type());
      tensor = convert(value, data.options());
    }
  }
  if (number.isSymbolic()) return;
  try {
    constant_of(number, data.scalar_type());
  } catch (const std::exception&) {
    TM_CHECK(false, op, ": ", name, " ", number, " cannot be converted to dtype ",
             data.scalar_type(), " without overflow");
  }
  if (tensor.defined()) number = 0;
}

void FillValue::check_zero_dim(const char* op, const char* name) const {
  TM_CHECK(!tensor.defined() || tensor.dim() == 0, op, ": ", name,
           " must be a number or a 0-dim tensor, but has shape ", tensor.sym_sizes());
}

}  // namespace torchmask
