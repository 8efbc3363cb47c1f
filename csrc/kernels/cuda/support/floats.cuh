// The types of numbers: how each is stored, and the type F that its arithmetic runs in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "vector.cuh"

namespace torchmask::cuda {

struct Half {
  using Bits = uint16_t;
  using F = float;
  __device__ static F widen(Bits bits) { return __half2float(__ushort_as_half(bits)); }
  __device__ static uint32_t narrow(F low, F high) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  }
};

struct BFloat16 {
  using Bits = uint16_t;
  using F = float;
  __device__ static F widen(Bits bits) { return bit_cast<F>(uint32_t{bits} << 16); }
  __device__ static uint32_t narrow(F low, F high) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
};

template <class Storage, class Arithmetic>
struct Native {
  using Bits = Storage;
  using F = Arithmetic;
  __device__ static F widen(Bits bits) { return bit_cast<F>(bits); }
};

using Float = Native<uint32_t, float>;
using Double = Native<uint64_t, double>;

template <class Signed>
struct Integer {
  using Bits = std::make_unsigned_t<Signed>;
  using F = int64_t;
  __device__ static F widen(Bits bits) { return static_cast<Signed>(bits); }
};

template <class Type>
using BitsOf = typename Type::Bits;

// 16-bit types convert in pairs, which run at four times the rate of single conversions.
template <class Type, int N>
__device__ Vec<BitsOf<Type>, N> narrow(const typename Type::F (&values)[N]) {
  Vec<BitsOf<Type>, N> vec;
  if constexpr (sizeof(BitsOf<Type>) == 2) {
#pragma unroll
    for (int e = 0; e < N; e += 2) vec.words[e / 2] = Type::narrow(values[e], values[(e + 1) % N]);
  } else {
    using Exact =
        std::conditional_t<std::is_integral_v<typename Type::F>, BitsOf<Type>, typename Type::F>;
#pragma unroll
    for (int e = 0; e < N; ++e) vec.set(e, bit_cast<BitsOf<Type>>(static_cast<Exact>(values[e])));
  }
  return vec;
}

// The type in which a Type's F is stored.
template <class Type, class F = typename Type::F>
using Accumulator = std::conditional_t<std::is_integral_v<F>, Integer<int64_t>,
                                       std::conditional_t<sizeof(F) == 4, Float, Double>>;

template <class Body>
void with_real(Number type, const Body& body) {
  switch (type) {
    case Number::kHalf:
      return body(Half{});
    case Number::kBFloat16:
      return body(BFloat16{});
    case Number::kFloat:
      return body(Float{});
    default:
      return body(Double{});
  }
}

template <class Body>
void with_number(Number type, const Body& body) {
  if (type == Number::kInt32) return body(Integer<int32_t>{});
  type == Number::kInt64 ? body(Integer<int64_t>{}) : with_real(type, body);
}

// For two types that are equal, or float and a 16-bit one.
template <class Body>
void with_real_pair(Number first, Number second, const Body& body) {
  with_real(first == Number::kFloat ? second : first, [&](auto type) {
    if (first == second) return body(type, type);
    if constexpr (sizeof(BitsOf<decltype(type)>) == 2) {
      first == Number::kFloat ? body(Float{}, type) : body(type, Float{});
    }
  });
}

}  // namespace torchmask::cuda
