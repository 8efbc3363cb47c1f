// What a thread of the segmented reduction holds: the reduction so far of its columns.
#pragma once

#include "terms.cuh"

namespace torchmask::cuda {

// A thread takes 16 bytes of a row, however the row is aligned.
template <class Type, int N>
constexpr int kPieces = kPerVector<BitsOf<Type>> / N;

// The reduction so far of one thread's Columns, in the o-th of the job's outer slices.
template <class Type, class Own, class Reducer>
class PartialResult {
  static constexpr bool kSums = std::is_same_v<Reducer, Sum>;

 public:
  using F = typename Type::F;
  using Elements = typename Own::template Elements<Type>;

  __device__ PartialResult(const job::Spmm& job, int64_t o, const Own& columns)
      : job_(job), columns_(columns), o_(o) {
    reset();
  }

  __device__ void reset() {
#pragma unroll
    for (F& each : state_) each = kSums ? 0 : identity_of<F>(job_.reduction);
  }

  template <class Id>
  __device__ Elements load(const job::Rows& rows, Id row, bool exists) const {
    // Unsigned, since that product takes fewer instructions.
    return columns_.template load<Type>(rows.data, rows.start(o_, std::make_unsigned_t<Id>(row)),
                                        exists);
  }

  // Takes in term(e) for each of its columns e.
  template <class Term>
  __device__ void fold(const Term& term) {
#pragma unroll
    for (int e = 0; e < Own::kCount; ++e) {
      state_[e] = Reducer::combine(job_.reduction, state_[e], term(e));
    }
  }

  // Takes in the partial results that cover the middle of a long group, from each level of the
  // tree.
  __device__ void take_partials(Segment segment) {
    const auto* level = static_cast<const F*>(job_.tree);
    int64_t blocks = job_.segments.members;
#pragma unroll 1
    for (int height = 1; segment.length() > 0; ++height) {
      blocks = static_cast<uint64_t>(blocks) >> kFanOutBits;
      const HeadAndTail ends = segment.climb(height < job_.levels, job_.segments.block_span);
      take_level(ends, level, blocks);
      level += job_.terms.outer * blocks * job_.terms.inner;
    }
  }

  // Writes the result of `length` members. It must be reset before further use.
  __device__ void write(int64_t row, int64_t length) {
    if (row == kNoRow) return;
    const int64_t start = (o_ * job_.segments.rows + row) * job_.terms.inner;
    if (job_.includes_base) {
      const Elements base = columns_.template load<Type>(job_.base, start);
      fold([&](int e) { return base[e]; });
    }
    if (kSums && job_.reduction == Reduction::kMean) {
#pragma unroll
      for (F& sum : state_) sum = mean_of(sum, length + job_.includes_base);
    }
    if (sizeof(BitsOf<Type>) < sizeof(F) && job_.writes_accumulators) {
      columns_.store(job_.output, start, Own::template round<Accumulator<Type>>(state_));
    } else {
      columns_.store(job_.output, start, Own::template round<Type>(state_));
    }
  }

 protected:
  const job::Spmm& job_;
  const Own columns_;
  const int64_t o_;

 private:
  // `level` is [outer, blocks, inner].
  __device__ void take_level(const HeadAndTail& ends, const F* level, int64_t blocks) {
    constexpr int kPartials = 4;
#pragma unroll 1
    for (int first = 0; first < ends.count; first += kPartials) {
      typename Own::template Elements<Accumulator<Type>> partials[kPartials];
#pragma unroll
      for (int u = 0; u < kPartials; ++u) {
        const int i = first + u;
        partials[u] = columns_.template load<Accumulator<Type>>(
            level, (o_ * blocks + ends[i]) * job_.terms.inner, i < ends.count);
      }
#pragma unroll
      for (int u = 0; u < kPartials; ++u) {
        if (first + u < ends.count) fold([&](int e) { return partials[u][e]; });
      }
    }
  }

  F state_[Own::kCount];
};

}  // namespace torchmask::cuda
