// Every primitive in plain C++, written so that the compiler can vectorise it. Each instruction
// set compiles these for itself, then replaces the ones that need its intrinsics.
#pragma once

#include <algorithm>
#include <array>

#include "../prefetch.h"
#include "fold.h"
#include "simd.h"

namespace torchmask::cpu::generic {

// Calls body(i) for each set bit.
template <class Body>
inline void for_each_set(const uint64_t* bits, int n, const Body& body) {
  for (int first = 0; first < n; first += 64) {
    for (uint64_t word = bits[first / 64]; word; word &= word - 1) {
      body(first + __builtin_ctzll(word));
    }
  }
}

// A table, in place of a shift by the loop's counter, is what lets SSE2 and NEON test bits as
// vectors.
inline constexpr auto kSingleBits = [] {
  std::array<uint32_t, 32> single{};
  for (int k = 0; k < 32; ++k) single[k] = 1u << k;
  return single;
}();

// out[i] = map(in[i], all ones or zero by bit i).
template <class T, class Map>
inline void map_by_bit(const T* in, const uint64_t* bits, int n, T* out, const Map& map) {
  int i = 0;
  for (; i + 32 <= n; i += 32) {
    const uint32_t half = bits[i / 64] >> (i % 64);
    stream_ahead<32>(in + i);
    stream_ahead<32>(out + i);
#pragma omp simd
    for (int k = 0; k < 32; ++k) out[i + k] = map(in[i + k], half & kSingleBits[k] ? -1 : 0);
  }
  for (; i < n; ++i) out[i] = map(in[i], bits[i / 64] >> (i % 64) & 1 ? -1 : 0);
}

template <class T>
inline T choose(int32_t all_or_none, T yes, T no) {
  if constexpr (std::is_floating_point_v<T>) {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    return bit_cast<T>(choose(all_or_none, bit_cast<Bits>(yes), bit_cast<Bits>(no)));
  } else if constexpr (sizeof(T) == 16) {
    return all_or_none ? yes : no;
  } else {
    return no ^ ((no ^ yes) & static_cast<T>(all_or_none));
  }
}

template <class T>
inline void pack(const T* in, int n, uint64_t significant, uint64_t* bits) {
  for (int first = 0; first < n; first += 64) {
    stream_ahead<64>(in + first);
    uint8_t truth[64] = {};
    for (int k = 0; k < lesser(64, n - first); ++k) {
      if constexpr (sizeof(T) == 16) {
        truth[k] = ((in[first + k].low | in[first + k].high) & significant) != 0;
      } else {
        truth[k] = (in[first + k] & static_cast<T>(significant)) != 0;
      }
    }
    uint64_t word = 0;
    for (int k = 0; k < 64; k += 8) {
      uint64_t eight;
      memcpy(&eight, truth + k, 8);
      word |= (eight * 0x0102040810204080) >> 56 << k;  // Gathers each byte's low bit.
    }
    bits[first / 64] = word;
  }
}

template <class T>
inline void compress(const T* in, const uint64_t* bits, int n, int, T* out) {
  for_each_set(bits, n, [&](int i) { *out++ = in[i]; });
}

template <class T>
inline void expand(const T* values, const T* base, const uint64_t* bits, int n, int, T* out) {
  if (base != out) std::copy_n(base, n, out);
  for_each_set(bits, n, [&](int i) { out[i] = *values++; });
}

template <class T>
inline void blend(T value, const T* base, const uint64_t* bits, int n, T* out) {
  map_by_bit(base, bits, n, out, [=](T old, int32_t bit) { return choose(bit, value, old); });
}

template <class T>
inline void store_where(const T* in, const uint64_t* bits, int n, T* out) {
  for (int first = 0; first < n; first += 64, in += 64, out += 64, ++bits) {
    stream_ahead<64>(out);
    if (~*bits) {
      for_each_set(bits, 64, [&](int i) { out[i] = in[i]; });
    } else {
      std::copy_n(in, 64, out);
    }
  }
}

inline void positions(const uint64_t* bits, int n, int, int64_t first, int64_t* out) {
  for_each_set(bits, n, [&](int i) { *out++ = first + i; });
}

inline int count(const uint64_t* bits, int words) {
  int total = 0;
  for (int w = 0; w < words; ++w) total += popcount(bits[w]);
  return total;
}

inline void keep_bits(KeepRule rule, int64_t first_word, int n, uint64_t* bits) {
  for (int w = 0; w < n; ++w) {
    uint64_t word = 0;
    for (int k = 0; k < 8; ++k)
      word |= uint64_t{rule.block_bits((first_word + w) * 8 + k)} << 8 * k;
    bits[w] = word;
  }
}

template <class F>
inline void add(const F* a, const F* b, int n, F* out) {
#pragma omp simd
  for (int i = 0; i < n; ++i) out[i] = a[i] + b[i];
}

template <class F>
inline F dropped(F x, int32_t kept, const Affine<F>& affine) {
  return x * choose(kept, affine.scale, F{0}) +
         choose(kept, affine.shift_kept, affine.shift_dropped);
}

template <class F>
inline void drop(const F* in, const uint64_t* keep, int n, Affine<F> affine, F* out) {
  map_by_bit(in, keep, n, out, [=](F x, int32_t kept) { return dropped(x, kept, affine); });
}

inline void widen_bfloat16(const uint16_t* in, int n, float* out) {
  for (int i = 0; i < n; ++i) out[i] = bit_cast<float>(uint32_t{in[i]} << 16);
}

inline void narrow_bfloat16(const float* in, int n, uint16_t* out) {
  for (int i = 0; i < n; ++i) {
    const auto bits = bit_cast<uint32_t>(in[i]);
    const uint32_t nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    out[i] = ((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : nearest_even) >> 16;
  }
}

inline void widen_half(const uint16_t* in, int n, float* out) {
  for (int i = 0; i < n; ++i) {
    const uint32_t size = in[i] & 0x7fff;
    const uint32_t rebias = size >= 0x7c00 ? 224 : 112;
    const uint32_t bits =
        size < 0x400 ? bit_cast<uint32_t>(size * 0x1p-24f) : (size << 13) + (rebias << 23);
    out[i] = bit_cast<float>(bits | (in[i] & 0x8000u) << 16);
  }
}

inline void narrow_half(const float* in, int n, uint16_t* out) {
  for (int i = 0; i < n; ++i) {
    const auto bits = bit_cast<uint32_t>(in[i]);
    const uint32_t size = bits & 0x7fffffff;
    uint32_t half;
    if (size > 0x7f800000) {
      half = 0x7e00 | (size >> 13 & 0x3ff);
    } else if (size < 0x38800000) {  // Subnormal: next to 0.5, a float's last place is 2^-24.
      half = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - bit_cast<uint32_t>(0.5f);
    } else {
      half = lesser<uint32_t>((size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00);
    }
    out[i] = half | (bits >> 16 & 0x8000);
  }
}

template <auto kWiden, auto kNarrow>
inline void drop_16_bit(const uint16_t* in, const uint64_t* keep, int n, Affine<float> affine,
                        uint16_t* out) {
  const auto step = [&](int i, int count) {
    float wide[32];
    kWiden(in + i, count, wide);
    const uint32_t bits = keep[i / 64] >> i % 64;
#pragma omp simd
    for (int k = 0; k < count; ++k)
      wide[k] = dropped(wide[k], bits & kSingleBits[k] ? -1 : 0, affine);
    kNarrow(wide, count, out + i);
  };
  int i = 0;
  for (; i + 32 <= n; i += 32) {
    stream_ahead<32>(in + i);
    stream_ahead<32>(out + i);
    step(i, 32);
  }
  if (i < n) step(i, n - i);
}

// Compiled<f>::call is f, built for one instruction set.
template <template <auto> class Compiled, auto kWiden, auto kNarrow>
Conversions conversions_for() {
  return {Compiled<kWiden>::call, Compiled<kNarrow>::call,
          Compiled<drop_16_bit<kWiden, kNarrow>>::call};
}

template <template <auto> class Compiled, class T>
Moves<T> moves_for() {
  return {Compiled<pack<T>>::call, Compiled<compress<T>>::call, Compiled<expand<T>>::call,
          Compiled<blend<T>>::call, Compiled<store_where<T>>::call};
}

template <template <auto> class Compiled>
Simd table(const char* name) {
  return {name,
          {moves_for<Compiled, uint8_t>(), moves_for<Compiled, uint16_t>(),
           moves_for<Compiled, uint32_t>(), moves_for<Compiled, uint64_t>(),
           moves_for<Compiled, Bytes16>()},
          {Arithmetic<float>{Compiled<add<float>>::call, Compiled<drop<float>>::call},
           Arithmetic<double>{Compiled<add<double>>::call, Compiled<drop<double>>::call}},
          conversions_for<Compiled, widen_half, narrow_half>(),
          conversions_for<Compiled, widen_bfloat16, narrow_bfloat16>(),
          {Compiled<fold<Half>>::call, Compiled<fold<BFloat16>>::call,
           Compiled<fold<Plain<float>>>::call, Compiled<fold<Plain<double>>>::call,
           fold<Plain<int32_t, int64_t>>, fold<Plain<int64_t>>},
          Compiled<keep_bits>::call,
          Compiled<count>::call,
          Compiled<positions>::call};
}

constexpr bool is_sparse(int count, int n) { return count * tuning::kSparseRatio < n; }

}  // namespace torchmask::cpu::generic
