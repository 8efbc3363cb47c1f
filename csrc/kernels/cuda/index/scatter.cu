// A scatter that reduces by atomics.
#include "../support/floats.cuh"
#include "../support/warp.cuh"
#include "pairs.cuh"

namespace torchmask::cuda {
namespace {

constexpr int kBatch = tuning::kScatterElements;

// The integers of a size, as the atomic functions spell them.
template <class T>
using Signed = std::conditional_t<sizeof(T) == 4, int, long long>;
template <class T>
using Unsigned = std::make_unsigned_t<Signed<T>>;

template <class T>
__device__ void add_to(T* target, T value) {
  using Sum = std::conditional_t<std::is_integral_v<T>, Unsigned<T>, T>;
  atomicAdd(reinterpret_cast<Sum*>(target), static_cast<Sum>(value));
}

// Floats have no atomic maximum. But those with no sign bit are ordered as signed integers are, and
// those with one in the reverse order of unsigned ones. A NaN is given the bits that beat all.
template <class T>
__device__ void raise_or_lower(bool is_max, T* target, T value) {
  Signed<T> bits = bit_cast<Signed<T>>(value);
  if (value != value) bits = ~Unsigned<T>{0} >> int{is_max};
  if (std::is_integral_v<T> || bits >= 0) {
    auto* word = reinterpret_cast<Signed<T>*>(target);
    is_max ? atomicMax(word, bits) : atomicMin(word, bits);
  } else {
    auto* word = reinterpret_cast<Unsigned<T>*>(target);
    is_max ? atomicMin(word, Unsigned<T>(bits)) : atomicMax(word, Unsigned<T>(bits));
  }
}

// Sorted indices would queue up at one address, so adjacent lanes that share a target add up their
// terms first. Returns whether this lane is the first of such a run, and so holds its sum.
template <class Int, class T>
__device__ bool sum_run(Int target, T& term) {
  const Int before = __shfl_up_sync(kAllLanes, target, 1);
  const unsigned follows = __ballot_sync(kAllLanes, lane() > 0 && target == before);
  if (!follows) return true;
  const int lanes_left = __ffs(~(follows >> 1 >> lane()));
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T other = __shfl_down_sync(kAllLanes, term, distance);
    if (distance < lanes_left) term = plus(term, other);
  }
  return !(follows >> lane() & 1);
}

template <class Type, class Int, bool kSums>
__global__ __launch_bounds__(kThreads) void scatter_kernel(const
                                                           __grid_constant__ job::Scatter job) {
  using F = typename Type::F;
  using T = std::conditional_t<std::is_integral_v<F>, Signed<BitsOf<Type>>, F>;
  OwnPairs<Int, kBatch> own(job.pairs);
  Vec<BitsOf<Type>, 1> terms[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    terms[u] = terms[u].load_aligned(static_cast<const BitsOf<Type>*>(job.pairs.members) +
                                     own.at[u].member);
  }
  own.find_rows();

  T* table = static_cast<T*>(job.pairs.table);
  T seen[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    if (!kSums && own.at[u].table != kNowhere<Int>) seen[u] = __ldcg(table + own.at[u].table);
  }
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    const Int target = own.at[u].table;
    T term = Type::widen(terms[u].get(0));
    if constexpr (kSums) {
      if (sum_run(target, term) && target != kNowhere<Int>) add_to(table + target, term);
    } else if (const bool is_max = job.reduction == Reduction::kMax; target != kNowhere<Int>) {
      // Most terms are beaten already. So are all by a NaN, whatever its bits.
      const bool is_beaten = seen[u] != seen[u] || (is_max ? seen[u] > term : seen[u] < term);
      if (!is_beaten) raise_or_lower(is_max, table + target, term);
    }
  }
}

}  // namespace

template <>
void run(const job::Scatter& job, const Queue& queue) {
  with_number(job.type, [&](auto type) {
    with_offset_type(job.pairs, [&](auto offset) {
      using Type = decltype(type);
      using Int = decltype(offset);
      launch(queue,
             is_sum(job.reduction) ? scatter_kernel<Type, Int, true>
                                   : scatter_kernel<Type, Int, false>,
             ceil_div(job.pairs.numel, kThreads * kBatch), job);
    });
  });
}

}  // namespace torchmask::cuda
