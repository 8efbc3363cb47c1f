// Stretches of a row of any Number type, seen in its accumulator F. They are at most kTile long.
#pragma once

#include "floats.h"

namespace torchmask::cpu {

template <class Body>
void with_accumulator(Number type, const Body& body) {
  if (type == Number::kInt32 || type == Number::kInt64) return body(int64_t{});
  type == Number::kDouble ? body(double{}) : body(float{});
}

// Returns the n elements from `start`: where they lie if they are of type F, and else in `buffer`.
template <class F>
const F* widen(Number type, const void* data, int64_t start, int n, F* buffer) {
  if (size_of(type) == sizeof(F)) return static_cast<const F*>(data) + start;
  if constexpr (std::is_same_v<F, float>) {
    conversions(type).widen(static_cast<const uint16_t*>(data) + start, n, buffer);
  } else {
    std::copy_n(static_cast<const int32_t*>(data) + start, n, buffer);
  }
  return buffer;
}

template <class F>
void narrow(Number type, const F* values, int n, void* data, int64_t start) {
  if (size_of(type) == sizeof(F)) {
    for (int c = 0; c < n; ++c) static_cast<F*>(data)[start + c] = values[c];
  } else if constexpr (std::is_same_v<F, float>) {
    conversions(type).narrow(values, n, static_cast<uint16_t*>(data) + start);
  } else {
    std::copy_n(values, n, static_cast<int32_t*>(data) + start);
  }
}

}  // namespace torchmask::cpu
