// Element types. A kernel that only moves data treats an element as an unsigned integer of its
// size.
#pragma once

#include <cstring>

#include "arithmetic.h"

namespace torchmask {

struct Bytes16 {
  uint64_t low;
  uint64_t high;
};

// A fill value: one element's bytes, repeated to fill 16. It therefore stays valid when adjacent
// elements are moved as one wider element.
using Constant = Bytes16;

template <class T>
TM_INLINE T element_of(const Constant& constant) {
  if constexpr (sizeof(T) == 16) {
    return constant;
  } else {
    return static_cast<T>(constant.low);
  }
}

// Calls `body` with a value of the unsigned type of that size.
template <class Body>
void with_element(int size, const Body& body) {
  switch (size) {
    case 1:
      return body(uint8_t{});
    case 2:
      return body(uint16_t{});
    case 4:
      return body(uint32_t{});
    case 8:
      return body(uint64_t{});
    default:
      return body(Bytes16{});
  }
}

// The types that kernels do arithmetic on. That runs in an accumulator: float for the first three,
// double, and int64 for the integers, which only reductions take.
enum class Number { kHalf, kBFloat16, kFloat, kDouble, kInt32, kInt64 };

constexpr int size_of(Number type) {
  return type == Number::kDouble || type == Number::kInt64  ? 8
         : type == Number::kFloat || type == Number::kInt32 ? 4
                                                            : 2;
}

constexpr int accumulator_size(Number type) { return type <= Number::kFloat ? 4 : 8; }

template <class To, class From>
TM_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace torchmask
