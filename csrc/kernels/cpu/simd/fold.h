// The inner loop of the segmented reduction, in the compiler's own vectors. Left to vectorise it
// itself, GCC keeps the accumulators in memory.
#pragma once

#include <algorithm>

#include "simd.h"

// Vectors pass only between functions that are inlined, so their calling convention is no concern.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace torchmask::cpu::generic {

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N>
using Vector = typename VectorOf<T, N>::type;

template <class To, int N, class From>
__attribute__((always_inline)) inline Vector<To, N> load_as(const From* from) {
  Vector<From, N> vector;
  memcpy(&vector, from, sizeof vector);
  return __builtin_convertvector(vector, Vector<To, N>);
}

// A type as it is stored, T, and as it is reduced, F. Single numbers have functions of their own,
// because GCC passes a vector of one through the stack.
template <class Stored, class Accumulator = Stored>
struct Plain {
  using T = Stored;
  using F = Accumulator;

  static F widen(T number) { return number; }

  template <int N>
  __attribute__((always_inline)) static Vector<F, N> load(const T* from) {
    return load_as<F, N>(from);
  }
};

struct BFloat16 : Plain<uint16_t, float> {
  static F widen(T number) { return bit_cast<F>(uint32_t{number} << 16); }

  template <int N>
  __attribute__((always_inline)) static Vector<F, N> load(const T* from) {
    return (Vector<F, N>)(load_as<uint32_t, N>(from) << 16);
  }
};

struct Half : Plain<uint16_t, float> {
  static F widen(T number) {
    const uint32_t size = number & 0x7fff, sign = number - size;
    if (__builtin_expect(size - 0x400 >= 0x7800, false)) return load<1>(&number)[0];  // Not normal.
    return bit_cast<F>((size << 13) + (112 << 23) + (sign << 16));
  }

  template <int N>
  __attribute__((always_inline)) static Vector<F, N> load(const T* from) {
    using Words = Vector<int32_t, N>;
    const Words bits = load_as<int32_t, N>(from), size = bits & 0x7fff;
    const Words subnormal = (Words)(__builtin_convertvector(size, Vector<F, N>) * 0x1p-24f);
    const Words normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
    return (Vector<F, N>)((size < 0x400 ? subnormal : normal) | ((bits > 0x7fff) & INT32_MIN));
  }
};

// Takes the columns from `c` in blocks of kVectors vectors of N, and returns where it stopped.
template <class Type, Reduction kReduction, int N, int kVectors, class F = typename Type::F>
inline int fold_blocks(const void* const* rows, const F* weights, int count, int c, int n,
                       bool is_first, F* state) {
  using Lanes = Vector<F, N>;
  using Wrapped = Vector<Wrapping<F>, N>;
  for (; c + N * kVectors <= n; c += N * kVectors) {
    Lanes block[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      block[v] = is_first ? Lanes{} + identity_of<F>(kReduction) : load_as<F, N>(state + c + v * N);
    for (int i = 0; i < count; ++i) {
      const auto* row = static_cast<const typename Type::T*>(rows[i]) + c;
      const Wrapping<F> weight = weights ? weights[i] : 1;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Lanes term = (Lanes)((Wrapped)Type::template load<N>(row + v * N) * weight),
                    old = block[v];
        if constexpr (kReduction == Reduction::kSum) {
          block[v] = (Lanes)((Wrapped)old + (Wrapped)term);
        } else {  // As `extreme` does it.
          block[v] = (term != term) | (kReduction == Reduction::kMax ? term > old : term < old)
                         ? term
                         : old;
        }
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const Lanes result = block[v];
      memcpy(state + c + v * N, &result, sizeof result);
    }
  }
  return c;
}

template <class Type, Reduction kReduction, class F = typename Type::F>
inline void fold_by(const void* const* rows, const F* weights, int count, int n, bool is_first,
                    F* state) {
  constexpr int N = 32 / sizeof(F);
  int c = fold_blocks<Type, kReduction, N, 8>(rows, weights, count, 0, n, is_first, state);
  c = fold_blocks<Type, kReduction, N, 2>(rows, weights, count, c, n, is_first, state);
  c = fold_blocks<Type, kReduction, N, 1>(rows, weights, count, c, n, is_first, state);
  c = fold_blocks<Type, kReduction, N / 2, 1>(rows, weights, count, c, n, is_first, state);
  for (; c < n; ++c) {
    F result = is_first ? identity_of<F>(kReduction) : state[c];
    for (int i = 0; i < count; ++i) {
      const F number = Type::widen(static_cast<const typename Type::T*>(rows[i])[c]);
      const F term = weights ? times(number, weights[i]) : number;
      result = kReduction == Reduction::kSum ? plus(result, term)
                                             : extreme(kReduction == Reduction::kMax, result, term);
    }
    state[c] = result;
  }
}

template <class Type>
inline void fold(Reduction reduction, const void* const* rows, const void* weights, int count,
                 int n, bool is_first, void* state) {
  const auto* factors = static_cast<const typename Type::F*>(weights);
  auto* own = static_cast<typename Type::F*>(state);
  if (is_sum(reduction))
    return fold_by<Type, Reduction::kSum>(rows, factors, count, n, is_first, own);
  reduction == Reduction::kMax
      ? fold_by<Type, Reduction::kMax>(rows, factors, count, n, is_first, own)
      : fold_by<Type, Reduction::kMin>(rows, factors, count, n, is_first, own);
}

}  // namespace torchmask::cpu::generic
