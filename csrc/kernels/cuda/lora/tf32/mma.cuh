// One tensor-core instruction for every dtype. TF32 holds any half or bfloat16 exactly, and 22 bits
// of a float as the sum of two. It also has one element a register, so fragments need no packing.
#pragma once

#include <cfloat>

#include "../../support/warp.cuh"
#include "../fragments.cuh"

namespace torchmask::cuda {

// c += A B, for a 16x8 A and an 8x8 B. With g = lane_group() and q = lane_in_group(), a lane holds:
//   a = A[g][q], A[g + 8][q], A[g][q + 4], A[g + 8][q + 4]
//   b = B[q][g], B[q + 4][g]
//   c = C[g][2q], C[g][2q + 1], C[g + 8][2q], C[g + 8][2q + 1]
__device__ inline void mma_tf32(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
#endif
}

template <int N>
struct Split {
  float high[N], low[N];

  __device__ Split(const float (&values)[N], bool needed) {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      high[e] = needed ? bit_cast<float>(bit_cast<uint32_t>(values[e]) & 0xffffe000) : values[e];
      low[e] = values[e] - high[e];
    }
  }
};

// c += a b. An operand that is "wide" has more bits than TF32, and is multiplied in two parts.
template <bool kWideA, bool kWideB>
__device__ void mma(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
  if constexpr (!kWideA && !kWideB) {
    mma_tf32(c, a, b);
  } else {
    const Split<4> left(a, kWideA);
    const Split<2> right(b, kWideB);
    float term[4] = {};
    if (kWideA) mma_tf32(term, left.low, right.high);
    if (kWideB) mma_tf32(term, left.high, right.low);
    // An infinity makes NaN of a low part. Hide that: the high parts give the right non-number.
#pragma unroll
    for (int e = 0; e < 4; ++e) term[e] = fmaxf(term[e], -FLT_MAX);
    mma_tf32(term, left.high, right.high);
    // Tensor cores truncate as they add, which over a long sum would cost a float several bits.
#pragma unroll
    for (int e = 0; e < 4; ++e) c[e] += term[e];
  }
}

}  // namespace torchmask::cuda
