// The jobs that have a result for each member: SDDMM, and its terms or their bits written out.
#include "terms.h"

namespace torchmask::cpu {
namespace {

// Calls body(term, member, columns) for each tile of each member's term, in accumulators.
template <class F, class Body>
void for_each_term_as(const job::EachMember& job, const job::Rows& factors, const Body& body) {
  const job::Terms& terms = job.terms;
  const Tiling tiling(terms, /*joins_heads=*/true);
  const job::Rows& by_source = terms.message.right.data ? terms.message.right : terms.values;
  const auto end_at = [&](const job::Ends& ends, int64_t position) {
    return ends.rows[ends.are_sorted ? position : job.order[position]];
  };
  const int64_t row_bytes = greater<int64_t>(kCacheLine, terms.inner * size_of(terms.type));
  parallel_for(terms.outer * job.members, grain_for(row_bytes), [&](int64_t begin, int64_t end) {
    for (int64_t o = begin / job.members, k = begin % job.members; begin < end; ++begin) {
      prefetch_row(by_source, terms, o,
                   end_at(terms.sources, lesser(k + tuning::kRowsAhead, job.members - 1)));
      const int64_t member = job.order[k], group = end_at(job.groups, k),
                    source = group == kNoRow ? kNoRow : end_at(terms.sources, k);
      tiling.for_each(o, [&](const Columns& at) {
        TermMaker<F> maker(terms, at);
        body(source == kNoRow ? kZeros<F> : maker.term(member, group, source, factors), member, at);
      });
      if (++k == job.members) k = 0, ++o;
    }
  });
}

template <class Body>
void for_each_term(const job::EachMember& job, const job::Rows& factors, const Body& body) {
  job.terms.type == Number::kDouble ? for_each_term_as<double>(job, factors, body)
                                    : for_each_term_as<float>(job, factors, body);
}

// The order of the additions is fixed, and compilers make vectors of it.
template <class F>
F sum_of(const F* numbers, int n) {
  constexpr int kLanes = 4;
  F sums[kLanes] = {}, rest = 0;
  for (; n >= kLanes; n -= kLanes, numbers += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += numbers[lane];
  }
  for (int c = 0; c < n; ++c) rest += numbers[c];
  return (sums[0] + sums[2]) + (sums[1] + sums[3]) + rest;
}

}  // namespace

template <>
void run(const job::WriteTerms& job) {
  for_each_term(job, {}, [&](const auto* term, int64_t member, const Columns& at) {
    narrow(job.terms.type, term, at.n, job.output,
           (at.o * job.members + member) * job.terms.inner + at.first);
  });
}

template <>
void run(const job::Sddmm& job) {
  const int64_t width = job.terms.head_width();
  for_each_term(job, job.factors, [&](const auto* products, int64_t member, const Columns& at) {
    auto* dot = static_cast<std::decay_t<decltype(*products)>*>(job.output) +
                member * job.terms.heads + at.head;
    const bool starts_head = at.first == at.head * width;
    for (int c = 0; c < at.n; c += at.head_width, ++dot)
      *dot = (starts_head ? 0 : *dot) + sum_of(products + c, at.head_width);
  });
}

template <>
void run(const job::ReluMask& job) {
  for_each_term(job, {}, [&](const auto* term, int64_t member, const Columns& at) {
    alignas(64) uint8_t flags[kTile + 8];
    for (int c = 0; c < at.n; ++c) flags[c] = term[c] != 0;
    std::fill_n(flags + at.n, 8, 0);
    auto* bits = static_cast<uint8_t*>(job.output) + member * job.terms.mask_bytes() + at.first / 8;
    for (int c = 0; c < at.n; c += 8) {
      uint64_t eight;
      memcpy(&eight, flags + c, 8);
      bits[c / 8] = eight * 0x0102040810204080u >> 56;  // Gathers each byte's low bit.
    }
  });
}

}  // namespace torchmask::cpu
