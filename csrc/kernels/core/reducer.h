// How the terms of a group are combined. The arithmetic runs in an accumulator F, and integers wrap
// around.
#pragma once

#include <cmath>
#include <type_traits>

#include "arithmetic.h"

namespace torchmask {

enum class Reduction { kSum, kMean, kMax, kMin };

template <class F>
using Wrapping = std::conditional_t<std::is_integral_v<F>, uint64_t, F>;

template <class F>
TM_INLINE F plus(F a, F b) {
  return static_cast<Wrapping<F>>(a) + static_cast<Wrapping<F>>(b);
}

template <class F>
TM_INLINE F times(F a, F b) {
  return static_cast<Wrapping<F>>(a) * static_cast<Wrapping<F>>(b);
}

// NaN wins.
template <class F>
TM_INLINE F extreme(bool is_max, F a, F b) {
  return (b != b) | (is_max ? b > a : b < a) ? b : a;
}

TM_INLINE constexpr bool is_sum(Reduction reduction) {
  return reduction == Reduction::kSum || reduction == Reduction::kMean;
}

template <class F>
TM_INLINE F identity_of(Reduction reduction) {
  if (is_sum(reduction)) return 0;
  if constexpr (std::is_integral_v<F>) {
    return reduction == Reduction::kMax ? INT64_MIN : INT64_MAX;
  } else {
    return reduction == Reduction::kMax ? -HUGE_VAL : HUGE_VAL;
  }
}

// The mean of integers is rounded down, as in torch.
template <class F>
TM_INLINE F mean_of(F sum, int64_t count) {
  if constexpr (std::is_integral_v<F>) {
    return sum / count - (sum % count < 0);
  } else {
    return sum / static_cast<F>(count);
  }
}

// The two reducers that a kernel is compiled for. A mean is a Sum that is divided at the end.

struct Sum {
  template <class F>
  TM_INLINE static F combine(Reduction, F a, F b) {
    return plus(a, b);
  }
};

struct Extreme {
  template <class F>
  TM_INLINE static F combine(Reduction reduction, F a, F b) {
    const bool is_max = reduction == Reduction::kMax;
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<F, float>) {  // This takes a third of the instructions.
      asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p max.NaN.f32 %0, %0, %1; @!p min.NaN.f32 %0, "
          "%0, "
          "%1; }"
          : "+f"(a)
          : "f"(b), "r"(int{is_max}));
      return a;
    }
#endif
    return extreme(is_max, a, b);
  }
};

}  // namespace torchmask
