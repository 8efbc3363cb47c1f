// Integer arithmetic that reads the same on the host and on the device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TM_INLINE __host__ __device__ __forceinline__
#else
#define TM_INLINE inline
#endif

#ifdef __CUDA_ARCH__
#define TM_PRAGMA(text) _Pragma(#text)
#define TM_UNROLL(times) TM_PRAGMA(unroll times)
#else
#define TM_UNROLL(times)
#endif

namespace torchmask {

TM_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
TM_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TM_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// The number of items in [first, first + width) that lie before `end`.
TM_INLINE constexpr int overlap(int64_t first, int width, int64_t end) {
  return static_cast<int>(greater<int64_t>(0, lesser<int64_t>(width, end - first)));
}

// The lowest n bits, for n in [0, 32].
TM_INLINE constexpr uint32_t low_bits(int n) {
  return static_cast<uint32_t>((uint64_t{1} << n) - 1);
}

TM_INLINE uint64_t wide_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  uint64_t product;  // Left to itself, nvcc spends a second instruction on the zero high words.
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
#else
  return uint64_t{a} * b;
#endif
}

TM_INLINE int popcount(uint64_t word) {
#ifdef __CUDA_ARCH__
  return __popcll(word);
#else
  return __builtin_popcountll(word);
#endif
}

// Division of non-negative int64s by a fixed divisor, as a multiplication and a shift (Granlund
// and Montgomery, 1994). A GPU has no divider, and a 64-bit division costs it some 100 cycles.
class Divider {
 public:
  template <class Int>
  struct Result {
    Int quotient;
    Int remainder;
  };

  Divider() = default;

  explicit Divider(int64_t divisor) : divisor_(divisor), magic_(1), shift_(0) {
    if (divisor <= 1) return;
    shift_ = 64 - __builtin_clzll(divisor - 1);
    const __uint128_t excess = (uint64_t{1} << shift_) - divisor;
    magic_ = static_cast<uint64_t>((excess << 64) / divisor) + 1;
  }

  TM_INLINE int64_t value() const { return divisor_; }

  TM_INLINE Result<int64_t> divide(int64_t n) const {
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(n, magic_);
#else
    const uint64_t high = (static_cast<__uint128_t>(n) * magic_) >> 64;
#endif
    const int64_t quotient = (high + n) >> shift_;
    return {quotient, n - quotient * divisor_};
  }

#ifdef __CUDACC__
  // Takes a third of the instructions. Both n and the divisor must be below 2^31.
  __device__ Result<uint32_t> divide(uint32_t n) const {
    const uint32_t quotient = (__umulhi(n, (magic_ >> 32) + 1) + n) >> shift_;
    return {quotient, n - quotient * static_cast<uint32_t>(divisor_)};
  }
#endif

 private:
  int64_t divisor_;
  uint64_t magic_;
  int shift_;
};

}  // namespace torchmask
