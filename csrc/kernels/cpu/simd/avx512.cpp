// Only what gains from AVX-512: dropout, and stores that leave other elements alone.
#ifdef __x86_64__

#include <immintrin.h>

#include "generic.h"

#define TM_AVX512 \
  __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi2,bmi,bmi2,popcnt"), flatten))

namespace torchmask::cpu {
namespace {

// The masked instructions, by element size. Masked-off lanes touch no memory.
template <class T>
struct Lanes;

#define TM_LANES(BITS)                                                \
  template <>                                                         \
  struct Lanes<uint##BITS##_t> {                                      \
    TM_AVX512 static __m512i load(uint64_t lanes, const void* p) {    \
      return _mm512_maskz_loadu_epi##BITS(lanes, p);                  \
    }                                                                 \
    TM_AVX512 static void store(uint64_t lanes, void* p, __m512i v) { \
      _mm512_mask_storeu_epi##BITS(p, lanes, v);                      \
    }                                                                 \
  };

TM_LANES(8)
TM_LANES(16)
TM_LANES(32)
TM_LANES(64)

template <class T>
constexpr int kStep = 64 / sizeof(T);

// A vector, or as much of one as lies before `end`. Only the last is masked, because Zen 5 streams
// masked accesses at a fraction of its speed.
template <class T>
TM_AVX512 __m512i load(const T* p, const T* end) {
  stream_ahead(p);
  return end - p >= kStep<T> ? _mm512_loadu_si512(p) : Lanes<T>::load(_bzhi_u64(-1, end - p), p);
}

template <class T>
TM_AVX512 void store(T* p, const T* end, __m512i v) {
  stream_ahead(p);
  end - p >= kStep<T> ? _mm512_storeu_si512(p, v) : Lanes<T>::store(_bzhi_u64(-1, end - p), p, v);
}

template <class T>
TM_AVX512 uint64_t step_bits(const uint64_t* bits, int i) {
  return _bzhi_u64(bits[i / 64] >> (i % 64), kStep<T>);
}

template <class T>
TM_AVX512 void store_where(const T* in, const uint64_t* bits, int n, T* out) {
  for (int i = 0; i < n; i += kStep<T>) {
    stream_ahead(out + i);
    Lanes<T>::store(step_bits<T>(bits, i), out + i, load(in + i, in + n));
  }
}

// Philox on eight blocks a vector, which make one word of keep bits. Each word sits in the low
// half of a 64-bit lane, where vpmuludq wants it; the high halves hold rubbish until the end.
TM_AVX512 void keep_bits(KeepRule rule, int64_t first_word, int n, uint64_t* bits) {
  constexpr int kVectors = tuning::kAvx512PhiloxVectors, kXor3 = 0x96;
  const __m512i multiplier0 = _mm512_set1_epi64(Philox::kMultiplier0);
  const __m512i multiplier1 = _mm512_set1_epi64(Philox::kMultiplier1);
  const __m512i bound = _mm512_set1_epi16(rule.high);
  // Interleaving the halves of a word's blocks leaves them in the order 0..3, 4..7.
  const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
  for (int w = 0; w < n; w += kVectors) {
    __m512i x[kVectors][4];
    for (int v = 0; v < kVectors; ++v) {
      x[v][0] = _mm512_set1_epi64((first_word + w + v) * 8) + order;
      x[v][1] = _mm512_srli_epi64(x[v][0], 32);
      x[v][2] = x[v][3] = _mm512_setzero_si512();
    }
    for (int round = 0; round < Philox::kRounds; ++round) {
      const auto key = Philox::Key::of(rule.seed, round);
      const __m512i keys0 = _mm512_set1_epi32(key.low), keys1 = _mm512_set1_epi32(key.high);
      for (auto& word : x) {
        const __m512i product0 = _mm512_mul_epu32(word[0], multiplier0);
        const __m512i product1 = _mm512_mul_epu32(word[2], multiplier1);
        word[0] = _mm512_ternarylogic_epi32(_mm512_srli_epi64(product1, 32), word[1], keys0, kXor3);
        word[2] = _mm512_ternarylogic_epi32(_mm512_srli_epi64(product0, 32), word[3], keys1, kXor3);
        word[1] = product1;
        word[3] = product0;
      }
    }
    for (int v = 0; v < kVectors && w + v < n; ++v) {
      const __m512i front = _mm512_mask_shuffle_epi32(x[v][0], 0xaaaa, x[v][1], _MM_PERM_CCAA);
      const __m512i back = _mm512_mask_shuffle_epi32(x[v][2], 0xaaaa, x[v][3], _MM_PERM_CCAA);
      const __m512i low = _mm512_unpacklo_epi64(front, back);
      const __m512i high = _mm512_unpackhi_epi64(front, back);
      bits[w + v] = _mm512_cmpgt_epu16_mask(low, bound) |
                    uint64_t{_mm512_cmpgt_epu16_mask(high, bound)} << 32;
      if (_mm512_cmpeq_epi16_mask(low, bound) | _mm512_cmpeq_epi16_mask(high, bound)) {
        generic::keep_bits(rule, first_word + w + v, 1, bits + w + v);
      }
    }
  }
}

TM_AVX512 __m512 dropped(__m512 x, __mmask16 kept, const Affine<float>& affine) {
  return x * _mm512_maskz_mov_ps(kept, _mm512_set1_ps(affine.scale)) +
         _mm512_mask_blend_ps(kept, _mm512_set1_ps(affine.shift_dropped),
                              _mm512_set1_ps(affine.shift_kept));
}

// Sixteen numbers of a 16-bit type, to floats and back.
struct Half {
  TM_AVX512 static __m512 widen(__m256i x) { return _mm512_cvtph_ps(x); }
  TM_AVX512 static __m256i narrow(__m512 x) {
    return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  }
};

struct BFloat16 {
  TM_AVX512 static __m512 widen(__m256i x) {
    return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(x), 16);
  }
  // A NaN is not rounded, which could turn it into a number. Arithmetic has made it quiet.
  TM_AVX512 static __m256i narrow(__m512 x) {
    const __m512i bits = (__m512i)x, odd = _mm512_srli_epi32(bits, 16) & _mm512_set1_epi32(1);
    const __m512i bias = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff));
    const __mmask16 is_number = _mm512_cmp_ps_mask(x, x, _CMP_ORD_Q);
    return _mm512_cvtepi32_epi16(
        _mm512_srli_epi32(_mm512_mask_add_epi32(bits, is_number, bits, bias), 16));
  }
};

template <class Type>
TM_AVX512 void drop_16_bit(const uint16_t* in, const uint64_t* keep, int n, Affine<float> affine,
                           uint16_t* out) {
  const auto drop_16 = [&](__m256i x, __mmask16 kept) TM_AVX512 {
    return Type::narrow(dropped(Type::widen(x), kept, affine));
  };
  for (int i = 0; i < n; i += kStep<uint16_t>) {
    const __m512i x = load(in + i, in + n);
    const uint32_t kept = step_bits<uint16_t>(keep, i);
    const __m256i front = drop_16(_mm512_castsi512_si256(x), kept),
                  back = drop_16(_mm512_extracti64x4_epi64(x, 1), kept >> 16);
    store(out + i, out + n, _mm512_inserti64x4(_mm512_castsi256_si512(front), back, 1));
  }
}

TM_AVX512 void widen_bfloat16(const uint16_t* in, int n, float* out) {
  generic::widen_bfloat16(in, n, out);
}
TM_AVX512 void narrow_bfloat16(const float* in, int n, uint16_t* out) {
  generic::narrow_bfloat16(in, n, out);
}

template <class T>
void use_masked_stores(Simd& table) {
  std::get<Moves<T>>(table.moves).store_where = store_where<T>;
}

}  // namespace

Simd avx512_simd() {
  Simd table = avx2_simd();
  table.name = "avx512";
  use_masked_stores<uint8_t>(table);
  use_masked_stores<uint16_t>(table);
  use_masked_stores<uint32_t>(table);
  use_masked_stores<uint64_t>(table);
  table.bfloat16.widen = widen_bfloat16;
  table.bfloat16.narrow = narrow_bfloat16;
  table.half.drop = drop_16_bit<Half>;
  table.bfloat16.drop = drop_16_bit<BFloat16>;
  table.keep_bits = keep_bits;
  return table;
}

}  // namespace torchmask::cpu

#endif
