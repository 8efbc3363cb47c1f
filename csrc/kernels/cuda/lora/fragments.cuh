// Tensor-core arithmetic on 16-bit types, whose registers each hold a pair of elements.
//
// The unit is an 8x8 matrix in one register of each lane. With g = lane_group() and
// q = lane_in_group(), a lane holds columns 2q and 2q + 1 of row g.
#pragma once

#include "../support/floats.cuh"

namespace torchmask::cuda {

__device__ inline int lane_group() { return lane() / 4; }
__device__ inline int lane_in_group() { return lane() % 4; }

__device__ inline uint32_t transposed(uint32_t matrix) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// c += a b^T, for a 16x16 `a` and an 8x16 `b`. `a` lists its top left, bottom left, top right and
// bottom right matrices, and `b` its left and right. A lane holds two columns of c's row g, then
// the same two of row g + 8.
template <class Type>
__device__ void mma_16bit(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
#define TM_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<Type, Half>) {
    TM_MMA("f16");
  } else {
    TM_MMA("bf16");
  }
#undef TM_MMA
#endif
}

// A pair of ones and zeros, from the top bit of each half of `flags`.
template <class Type>
__device__ uint32_t ones_where(uint32_t flags) {
  uint32_t spread;  // Each half is filled with its top bit.
  asm("prmt.b32 %0, %1, 0, 0xbb99;" : "=r"(spread) : "r"(flags));
  return spread & (std::is_same_v<Type, Half> ? 0x3c003c00 : 0x3f803f80);
}

template <class Type>
__device__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  using Pair = std::conditional_t<std::is_same_v<Type, Half>, __half2, __nv_bfloat162>;
  return bit_cast<uint32_t>(__hmul2(bit_cast<Pair>(a), bit_cast<Pair>(b)));
}

}  // namespace torchmask::cuda
