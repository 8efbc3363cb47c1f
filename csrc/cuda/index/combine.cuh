// One step of a reduction. Its kind is fixed at compile time, and whether an extreme is a maximum
// is not.
#pragma once

#include "../support/floats.cuh"

namespace torchmask::cuda {

enum class Kind { kSum, kExtreme, kGated };

template <class F>
__device__ F combine(Kind kind, bool is_max, F a, F b) {
  if (kind != Kind::kExtreme) return plus(a, b);
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<F, float>) {  // A third of the instructions.
    asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p max.NaN.f32 %0, %0, %1; @!p min.NaN.f32 %0, %0, "
        "%1; }"
        : "+f"(a)
        : "f"(b), "r"(int{is_max}));
    return a;
  }
#endif
  return extreme(is_max, a, b);
}

}  // namespace torchmask::cuda
