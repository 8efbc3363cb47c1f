// The CPU's inner loops, as tables of functions: one table for each instruction set, chosen at run
// time. All give the same bits, and none touches memory outside the elements that it is given.
#pragma once

#include <array>
#include <string>
#include <tuple>
#include <vector>

#include "../../core/element.h"
#include "../../core/random_stream.h"
#include "../../core/segments.h"

namespace torchmask::cpu {

// Primitives that move elements of one size. `bits` has one bit for each of n elements, in whole
// words, and `count` of them are set.
template <class T>
struct Moves {
  void (*pack)(const T* in, int n, uint64_t significant, uint64_t* bits);
  // Copies the true elements to the front of `out`.
  void (*compress)(const T* in, const uint64_t* bits, int n, int count, T* out);
  // out = bit ? the next of `values` : base. `base` may be `out`.
  void (*expand)(const T* values, const T* base, const uint64_t* bits, int n, int count, T* out);
  // out = bit ? value : base. `base` may be `out`.
  void (*blend)(T value, const T* base, const uint64_t* bits, int n, T* out);
  // out = in where the bit is set. Unlike the two above, it stores to no other element of `out`.
  void (*store_where)(const T* in, const uint64_t* bits, int n, T* out);
};

// What dropout does to a kept and to a dropped element.
template <class F>
struct Affine {
  F scale, shift_kept, shift_dropped;
};

template <class F>
struct Arithmetic {
  void (*add)(const F* a, const F* b, int n, F* out);
  void (*drop)(const F* in, const uint64_t* keep, int n, Affine<F> affine, F* out);
};

struct Conversions {
  void (*widen)(const uint16_t* in, int n, float* out);
  void (*narrow)(const float* in, int n, uint16_t* out);
  // Widens, drops and narrows in one pass.
  void (*drop)(const uint16_t* in, const uint64_t* keep, int n, Affine<float> affine,
               uint16_t* out);
};

// Folds `count` rows of n elements, each times its weight if there are any, into `state`. The
// weights and the state are accumulators. With `is_first`, it starts from the reduction's identity
// and ignores what `state` held. Then `state` may also be one of the rows.
using Fold = void (*)(Reduction reduction, const void* const* rows, const void* weights, int count,
                      int n, bool is_first, void* state);

struct Simd {
  const char* name;
  std::tuple<Moves<uint8_t>, Moves<uint16_t>, Moves<uint32_t>, Moves<uint64_t>, Moves<Bytes16>>
      moves;
  std::tuple<Arithmetic<float>, Arithmetic<double>> arithmetic;
  Conversions half, bfloat16;
  std::array<Fold, 6> fold;  // By Number.
  // The keep bits of n words' worth of the stream. Word w starts at element 64 * w.
  void (*keep_bits)(KeepRule rule, int64_t first_word, int n, uint64_t* bits);
  int (*count)(const uint64_t* bits, int words);
  // `first` plus the place of each set bit.
  void (*positions)(const uint64_t* bits, int n, int count, int64_t first, int64_t* out);
};

Simd portable_simd();
#ifdef __x86_64__
Simd avx2_simd();
Simd avx512_simd();
#endif

// The best table that this machine can run, unless use_simd chose another.
const Simd& simd();
std::vector<std::string> supported_simd();
void use_simd(const std::string& name);

template <class T>
const Moves<T>& moves() {
  return std::get<Moves<T>>(simd().moves);
}

}  // namespace torchmask::cpu
