#ifdef __x86_64__

#include <immintrin.h>

#include <utility>

#include "generic.h"

#define TM_AVX2 __attribute__((target("avx2,bmi,bmi2,f16c,popcnt"), flatten))

namespace torchmask::cpu {
namespace {

template <auto Function>
struct Compiled;

template <class Result, class... Args, Result (*Function)(Args...)>
struct Compiled<Function> {
  TM_AVX2 static Result call(Args... args) { return Function(args...); }
};

TM_AVX2 __m256i load256(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}
TM_AVX2 __m128i load128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
TM_AVX2 void store256(void* p, __m256i v) { _mm256_storeu_si256(static_cast<__m256i*>(p), v); }
TM_AVX2 void store128(void* p, __m128i v) { _mm_storeu_si128(static_cast<__m128i*>(p), v); }

// For each byte of mask bits, the lane that each of eight lanes reads. Under kExpand, a false lane
// is negative.
using Shuffles = std::array<std::array<int8_t, 8>, 256>;

constexpr Shuffles make_shuffles(bool expand) {
  Shuffles table{};
  for (int bits = 0; bits < 256; ++bits) {
    for (int lane = 0, prefix_count = 0; lane < 8; ++lane) {
      const bool set = bits >> lane & 1;
      if (expand) table[bits][lane] = set ? prefix_count : -1;
      if (!expand && set) table[bits][prefix_count] = lane;
      prefix_count += set;
    }
  }
  return table;
}

constexpr Shuffles kCompress = make_shuffles(false), kExpand = make_shuffles(true);

// Eight lanes a step; an 8-byte element takes two of them.
template <class T>
constexpr int kStep = sizeof(T) == 8 ? 4 : 8;

// As far as the end of bit i's word.
TM_AVX2 uint64_t bits_from(const uint64_t* bits, unsigned i) { return bits[i / 64] >> i % 64; }

// One step: out = the lanes of `in` that the table names, or `base` where it is negative.
template <class T>
TM_AVX2 void shuffle(const Shuffles& table, unsigned bits, const T* in, const T* base, T* out) {
  if constexpr (sizeof(T) == 8) {
    bits = (bits | bits << 2) & 0x33;
    bits = ((bits | bits << 1) & 0x55) * 3;
  }
  __m128i from = _mm_loadu_si64(table[bits].data());
  if constexpr (sizeof(T) == 1) {
    __m128i moved = _mm_shuffle_epi8(_mm_loadu_si64(in), from);
    if (base) moved = _mm_blendv_epi8(moved, _mm_loadu_si64(base), from);
    _mm_storeu_si64(out, moved);
  } else if constexpr (sizeof(T) == 2) {
    from = _mm_unpacklo_epi8(from, from);
    from = _mm_or_si128(_mm_add_epi8(from, from), _mm_set1_epi16(0x0100));
    __m128i moved = _mm_shuffle_epi8(load128(in), from);
    if (base) moved = _mm_blendv_epi8(moved, load128(base), from);
    store128(out, moved);
  } else {
    const __m256i wide = _mm256_cvtepi8_epi32(from);
    __m256i moved = _mm256_permutevar8x32_epi32(load256(in), wide);
    if (base) moved = _mm256_blendv_epi8(moved, load256(base), wide);
    store256(out, moved);
  }
}

// Compresses, or expands over `base`, while a whole vector of true elements is left, because the
// memory after the last belongs to another thread. Returns how many elements, and how many true
// ones, it has done.
template <bool kExpands, class T>
TM_AVX2 std::pair<int, int> shuffle_steps(const T* in, const T* base, const uint64_t* bits,
                                          int count, T* out) {
  constexpr int kLine = kCacheLine / sizeof(T);
  int i = 0, done = 0;
  const auto step = [&](uint64_t ahead) TM_AVX2 {
    const unsigned own = ahead & low_bits(kStep<T>);
    kExpands ? shuffle<T>(kExpand, own, in + done, base + i, out + i)
             : shuffle<T>(kCompress, own, in + i, nullptr, out + done);
    i += kStep<T>, done += popcount(own);
  };
  while (done + kLine <= count) {
    stream_ahead(in + (kExpands ? done : i));
    stream_ahead(out + (kExpands ? i : done));
    if (kExpands) stream_ahead(base + i);
    const uint64_t ahead = bits_from(bits, i);
    for (int k = 0; k < kLine; k += kStep<T>) step(ahead >> k);
  }
  while (done + kStep<T> <= count) step(bits_from(bits, i));
  return {i, done};
}

template <class T>
TM_AVX2 void compress(const T* in, const uint64_t* bits, int n, int count, T* out) {
  if (generic::is_sparse(count, n)) return generic::compress(in, bits, n, count, out);
  auto [i, done] = shuffle_steps<false, T>(in, nullptr, bits, count, out);
  for (; done < count; ++i) {
    out[done] = in[i];
    done += bits_from(bits, i) & 1;
  }
}

template <class T>
TM_AVX2 void expand(const T* values, const T* base, const uint64_t* bits, int n, int count,
                    T* out) {
  if (generic::is_sparse(count, n)) return generic::expand(values, base, bits, n, count, out);
  auto [i, done] = shuffle_steps<true>(values, base, bits, count, out);
  for (; done < count; ++i) {
    const int bit = bits_from(bits, i) & 1;
    out[i] = generic::choose(-bit, values[done], base[i]);
    done += bit;
  }
  if (base != out) std::copy(base + i, base + n, out + i);
}

TM_AVX2 void positions(const uint64_t* bits, int n, int count, int64_t first, int64_t* out) {
  if (generic::is_sparse(count, n)) return generic::positions(bits, n, count, first, out);
  int i = 0, done = 0;
  for (; done + 8 <= count; i += 8) {
    const uint8_t own = bits_from(bits, i);
    const __m256i origin = _mm256_set1_epi64x(first + i);
    stream_ahead(out + done);
    const __m128i lanes = _mm_loadu_si64(kCompress[own].data());
    store256(out + done, _mm256_add_epi64(origin, _mm256_cvtepi8_epi64(lanes)));
    store256(out + done + 4,
             _mm256_add_epi64(origin, _mm256_cvtepi8_epi64(_mm_srli_si128(lanes, 4))));
    done += popcount(own);
  }
  for (; done < count; ++i) {
    out[done] = first + i;
    done += bits_from(bits, i) & 1;
  }
}

TM_AVX2 void pack_bytes(const uint8_t* in, int n, uint64_t significant, uint64_t* bits) {
  const __m256i wanted = _mm256_set1_epi64x(significant);
  int i = 0;
  for (; i + 64 <= n; i += 64) {
    stream_ahead(in + i);
    uint64_t falses = 0;
    for (int half = 0; half < 64; half += 32) {
      const __m256i bytes = _mm256_and_si256(load256(in + i + half), wanted);
      const uint32_t zeros = _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_setzero_si256()));
      falses |= uint64_t{zeros} << half;
    }
    bits[i / 64] = ~falses;
  }
  generic::pack(in + i, n - i, significant, bits + i / 64);
}

// Swaps the middle two of every four lanes.
TM_AVX2 __m256i swapped(__m256i lanes) {
  return _mm256_shuffle_epi32(lanes, _MM_SHUFFLE(3, 1, 2, 0));
}

// The high halves of eight products, in swapped order: one shuffle can gather them no other way.
TM_AVX2 __m256i swapped_high_products(__m256i lanes, __m256i multiplier) {
  const __m256i even = _mm256_mul_epu32(lanes, multiplier);
  const __m256i odd =
      _mm256_mul_epu32(_mm256_shuffle_epi32(lanes, _MM_SHUFFLE(3, 3, 1, 1)), multiplier);
  return _mm256_castps_si256(_mm256_shuffle_ps(_mm256_castsi256_ps(even), _mm256_castsi256_ps(odd),
                                               _MM_SHUFFLE(3, 1, 3, 1)));
}

// Philox on eight blocks a vector, which make one word of keep bits. The lanes of a block's odd
// words stay swapped against those of its even words, so that each round finds them in line.
TM_AVX2 void keep_bits(KeepRule rule, int64_t first_word, int n, uint64_t* bits) {
  static_assert(Philox::kRounds % 2 == 0, "The even words must end in the order they began in.");
  constexpr int kVectors = tuning::kAvx2PhiloxVectors;
  const __m256i multiplier0 = _mm256_set1_epi32(Philox::kMultiplier0);
  const __m256i multiplier1 = _mm256_set1_epi32(Philox::kMultiplier1);
  const __m256i sign = _mm256_set1_epi16(INT16_MIN);  // AVX2 compares only signed halves.
  const __m256i bound = _mm256_set1_epi16(rule.high) ^ sign;
  // Interleaving the words of these blocks leaves them in the order 0..3, 4..7.
  const __m256i order = _mm256_setr_epi32(0, 1, 4, 5, 2, 3, 6, 7);
  for (int w = 0; w < n; w += kVectors) {
    __m256i x[kVectors][4];
    for (int v = 0; v < kVectors; ++v) {
      const int64_t first_block = (first_word + w + v) * 8;
      x[v][0] = _mm256_set1_epi32(first_block) | order;
      x[v][1] = _mm256_set1_epi32(first_block >> 32);
      x[v][2] = x[v][3] = _mm256_setzero_si256();
    }
    for (int round = 0; round < Philox::kRounds; ++round) {
      const auto key = Philox::Key::of(rule.seed, round);
      for (auto& word : x) {
        const __m256i word0 = word[0], word2 = word[2];
        word[0] = swapped_high_products(word2, multiplier1) ^ word[1] ^ _mm256_set1_epi32(key.low);
        word[2] = swapped_high_products(word0, multiplier0) ^ word[3] ^ _mm256_set1_epi32(key.high);
        word[1] = _mm256_mullo_epi32(word2, multiplier1);
        word[3] = _mm256_mullo_epi32(word0, multiplier0);
      }
    }
    for (int v = 0; v < kVectors && w + v < n; ++v) {
      __m256i above[4], ties = _mm256_setzero_si256();
      for (int k = 0; k < 4; ++k) {
        const __m256i draws = (k % 2 ? swapped(x[v][k]) : x[v][k]) ^ sign;
        above[k] = _mm256_cmpgt_epi16(draws, bound);
        ties |= _mm256_cmpeq_epi16(draws, bound);
      }
      const __m256i even = _mm256_packs_epi16(above[0], above[2]);
      const __m256i odd = _mm256_packs_epi16(above[1], above[3]);
      const __m256i front = _mm256_unpacklo_epi16(even, odd);
      const __m256i back = _mm256_unpackhi_epi16(even, odd);
      const uint32_t low = _mm256_movemask_epi8(_mm256_unpacklo_epi32(front, back));
      const uint32_t high = _mm256_movemask_epi8(_mm256_unpackhi_epi32(front, back));
      bits[w + v] = low | uint64_t{high} << 32;
      if (_mm256_movemask_epi8(ties)) generic::keep_bits(rule, first_word + w + v, 1, bits + w + v);
    }
  }
}

TM_AVX2 void widen_half(const uint16_t* in, int n, float* out) {
  int i = 0;
  for (; i + 8 <= n; i += 8) _mm256_storeu_ps(out + i, _mm256_cvtph_ps(load128(in + i)));
  generic::widen_half(in + i, n - i, out + i);
}

TM_AVX2 void narrow_half(const float* in, int n, uint16_t* out) {
  int i = 0;
  for (; i + 8 <= n; i += 8) {
    store128(out + i, _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT));
  }
  generic::narrow_half(in + i, n - i, out + i);
}

TM_AVX2 void widen_bfloat16(const uint16_t* in, int n, float* out) {
  int i = 0;
  for (; i + 8 <= n; i += 8)
    store256(out + i, _mm256_slli_epi32(_mm256_cvtepu16_epi32(load128(in + i)), 16));
  generic::widen_bfloat16(in + i, n - i, out + i);
}

// Leaves the nearest bfloat16 in the top half of each lane, with ties to even.
TM_AVX2 __m256i with_rounded_top(__m256 x) {
  const __m256i bits = _mm256_castps_si256(x);
  const __m256i odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
  return _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
}

// From the first NaN on, which rounding could turn into a number, the generic loop takes over.
TM_AVX2 void narrow_bfloat16(const float* in, int n, uint16_t* out) {
  const auto rounded = [](__m256 x) TM_AVX2 { return _mm256_srli_epi32(with_rounded_top(x), 16); };
  int i = 0;
  for (; i + 16 <= n; i += 16) {
    const __m256 front = _mm256_loadu_ps(in + i), back = _mm256_loadu_ps(in + i + 8);
    if (_mm256_movemask_ps(_mm256_cmp_ps(front, back, _CMP_UNORD_Q))) break;
    const __m256i interleaved = _mm256_packus_epi32(rounded(front), rounded(back));
    store256(out + i, _mm256_permute4x64_epi64(interleaved, _MM_SHUFFLE(3, 1, 2, 0)));
  }
  generic::narrow_bfloat16(in + i, n - i, out + i);
}

// Sixteen numbers of a 16-bit type as two vectors of floats, and which of them each lane holds.
struct HalfLanes {
  static constexpr int element(int vector, int lane) { return 8 * vector + lane; }

  TM_AVX2 static __m256 widen(const uint16_t* in, int vector) {
    return _mm256_cvtph_ps(load128(in + 8 * vector));
  }
  TM_AVX2 static __m256i narrow(__m256 first, __m256 second) {
    return _mm256_setr_m128i(_mm256_cvtps_ph(first, _MM_FROUND_TO_NEAREST_INT),
                             _mm256_cvtps_ph(second, _MM_FROUND_TO_NEAREST_INT));
  }
};

// One vector holds the even elements and the other the odd ones, so widening needs no shuffle.
struct BFloat16Lanes {
  static constexpr int element(int vector, int lane) { return 2 * lane + vector; }

  TM_AVX2 static __m256 widen(const uint16_t* in, int vector) {
    const __m256i pairs = load256(in);
    return (__m256)(vector ? pairs & _mm256_set1_epi32(0xffff0000) : _mm256_slli_epi32(pairs, 16));
  }
  // A NaN here comes from a bfloat16 or from arithmetic. Its low half is zero, so rounding leaves
  // it a NaN.
  TM_AVX2 static __m256i narrow(__m256 even, __m256 odd) {
    return _mm256_blend_epi16(_mm256_srli_epi32(with_rounded_top(even), 16), with_rounded_top(odd),
                              0xaa);
  }
};

template <class Lanes, auto kWiden, auto kNarrow>
TM_AVX2 void drop_16_bit(const uint16_t* in, const uint64_t* keep, int n, Affine<float> affine,
                         uint16_t* out) {
  const auto dropped = [&](int i, int vector) TM_AVX2 {
    const auto bit = [&](int lane) { return 1 << Lanes::element(vector, lane); };
    const __m256i own =
        _mm256_setr_epi32(bit(0), bit(1), bit(2), bit(3), bit(4), bit(5), bit(6), bit(7));
    const auto kept = (__m256)_mm256_cmpeq_epi32(_mm256_set1_epi32(bits_from(keep, i)) & own, own);
    return Lanes::widen(in + i, vector) * _mm256_and_ps(kept, _mm256_set1_ps(affine.scale)) +
           _mm256_blendv_ps(_mm256_set1_ps(affine.shift_dropped), _mm256_set1_ps(affine.shift_kept),
                            kept);
  };
  int i = 0;
  for (; i + 64 <= n; i += 64) {
    stream_ahead<64>(in + i);
    stream_ahead<64>(out + i);
    for (int k = 0; k < 64; k += 16)
      store256(out + i + k, Lanes::narrow(dropped(i + k, 0), dropped(i + k, 1)));
  }
  generic::drop_16_bit<kWiden, kNarrow>(in + i, keep + i / 64, n - i, affine, out + i);
}

template <class Lanes, auto kWiden, auto kNarrow>
constexpr Conversions kConversions{kWiden, kNarrow, drop_16_bit<Lanes, kWiden, kNarrow>};

// A 16-bit type whose whole vectors are loaded by one of the conversions above.
template <class Type, auto kWiden>
struct Widened : Type {
  template <int N>
  __attribute__((always_inline)) static generic::Vector<float, N> load(const uint16_t* from) {
    if constexpr (N < 8) return Type::template load<N>(from);
    float wide[N];
    kWiden(from, N, wide);
    return generic::load_as<float, N>(wide);
  }
};

template <class T>
void use_shuffles(Simd& table) {
  std::get<Moves<T>>(table.moves).compress = compress<T>;
  std::get<Moves<T>>(table.moves).expand = expand<T>;
}

}  // namespace

Simd avx2_simd() {
  Simd table = generic::table<Compiled>("avx2");
  use_shuffles<uint8_t>(table);
  use_shuffles<uint16_t>(table);
  use_shuffles<uint32_t>(table);
  use_shuffles<uint64_t>(table);
  std::get<Moves<uint8_t>>(table.moves).pack = pack_bytes;
  table.half = kConversions<HalfLanes, widen_half, narrow_half>;
  table.bfloat16 = kConversions<BFloat16Lanes, widen_bfloat16, narrow_bfloat16>;
  table.fold[int(Number::kHalf)] =
      Compiled<generic::fold<Widened<generic::Half, widen_half>>>::call;
  table.fold[int(Number::kBFloat16)] =
      Compiled<generic::fold<Widened<generic::BFloat16, widen_bfloat16>>>::call;
  table.keep_bits = keep_bits;
  table.positions = positions;
  return table;
}

}  // namespace torchmask::cpu

#endif
