// What both kernels of the segmented reduction do with terms: combine them, and write the result.
#pragma once

#include "terms.cuh"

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

// Floats share one reciprocal. A correction by the remainder then rounds each quotient as a
// division would (Markstein, 1990), in a fraction of its code.
template <class F, int N>
__device__ void divide(F (&sums)[N], int64_t count) {
  const float divisor = count, reciprocal = __frcp_rn(divisor);
#pragma unroll
  for (F& sum : sums) {
    if constexpr (std::is_same_v<F, float>) {
      const float rough = sum * reciprocal;
      sum = isfinite(rough) ? fmaf(fmaf(-rough, divisor, sum), reciprocal, rough) : rough;
    } else {
      sum = mean_of(sum, count);
    }
  }
}

template <class Type, int N>
constexpr int kPieces = kPerVector<BitsOf<Type>> / N;

// Writes a thread's columns of an output row, from the `state` of that group's `length` members.
template <class Type, Kind kKind, class Own, class F>
__device__ void write_result(const job::Reduce& job, const Own& columns, int64_t o, int64_t row,
                             F (&state)[Own::kCount], int64_t length) {
  if (row == kNoRow) return;
  const int64_t start = (o * job.segments.rows + row) * job.terms.inner;
  if (kKind != Kind::kGated && job.includes_base) {
    const auto base = columns.template load<Type>(job.base, start);
#pragma unroll
    for (int e = 0; e < Own::kCount; ++e)
      state[e] = combine<F>(kKind, job.reduction == Reduction::kMax, state[e], base[e]);
  }
  if (kKind == Kind::kSum && job.reduction == Reduction::kMean)
    divide(state, length + job.includes_base);
  if (sizeof(BitsOf<Type>) < sizeof(F) && job.writes_accumulators) {
    columns.store(job.output, start, Own::template round<Accumulator<Type>>(state));
  } else {
    columns.store(job.output, start, Own::template round<Type>(state));
  }
}

}  // namespace torchmask::cuda
