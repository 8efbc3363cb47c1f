// SDDMM, and the terms of a reduction written out member by member.
#include "terms.h"

namespace torchmask::cpu {
namespace {

using Job = job::Sddmm;

int64_t end_of(const job::Ends& ends, const Job& job, int64_t position) {
  return ends.rows[ends.are_sorted ? position : job.order[position]];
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

template <class F>
void visit(const Job& job, const Tiling& tiling, int64_t o, int64_t position) {
  const job::Terms& terms = job.terms;
  const int64_t ahead = lesser(position + tuning::kRowsAhead, job.members - 1);
  prefetch_row(job.form == Job::kAdditive ? terms.slopes.right : terms.values, terms, o,
               end_of(terms.sources, job, ahead));
  const int64_t member = job.order[position], group = end_of(job.groups, job, position),
                source = group == kNoRow ? kNoRow : end_of(terms.sources, job, position);
  // This is job.parts(), without its division by the number of heads for each member.
  const int64_t width = tiling.head_width(), parts = ceil_div(width, Job::kPartWidth);
  F* dots = static_cast<F*>(job.output);
  if (job.form != Job::kTerms) {
    dots += member * terms.heads * parts;
    std::fill_n(dots, terms.heads * parts, 0);
    if (source == kNoRow) return;
  }
  tiling.for_each(o, [&](const Columns& at) {
    TermMaker<F> maker(terms, at);
    if (job.form == Job::kTerms) {
      return narrow(terms.type, maker.term(member, group, source), at.n, job.output,
                    (o * job.members + member) * terms.inner + at.first);
    }
    alignas(64) F buffer[kTile], value_buffer[kTile];
    const F* factors =
        maker.row(job.form == Job::kDot ? job.factors : terms.slopes.left, group, buffer);
    if (job.form == Job::kAdditive) {
      const F* others = maker.row(terms.slopes.right, source, value_buffer);
      for (int c = 0; c < at.n; ++c) buffer[c] = factors[c] + others[c];
      factors = buffer;
    }
    const F* values = maker.row(terms.values, source, value_buffer);
    for (int c = 0; c < at.n; ++c) buffer[c] = values[c] * factors[c];
    const F* products = maker.sloped(buffer, member, group, source);
    F* dot = dots + at.head * parts + (at.first - at.head * width) / Job::kPartWidth;
    for (int c = 0; c < at.n; c += at.head_width) *dot++ += sum_of(products + c, at.head_width);
  });
}

template <class F>
void write_relu_mask(const job::ReluMask& job, const Tiling& tiling, int64_t member) {
  const job::Terms& terms = job.terms;
  const int64_t ahead = lesser(member + tuning::kRowsAhead, job.members - 1);
  prefetch_row(terms.slopes.right, terms, 0, terms.sources.rows[ahead]);
  tiling.for_each(0, [&](const Columns& at) {
    TermMaker<F> maker(terms, at);
    const F* rectified = maker.term(member, 0, terms.sources.rows[member]);
    alignas(64) uint8_t flags[kTile + 8];
    for (int c = 0; c < at.n; ++c) flags[c] = rectified[c] != 0;  // NaN passes, as in torch.
    std::fill_n(flags + at.n, 8, 0);
    uint8_t* bits = job.bits + member * terms.mask_bytes() + at.first / 8;
    for (int c = 0; c < at.n; c += 8) {
      uint64_t eight;
      memcpy(&eight, flags + c, 8);
      bits[c / 8] = eight * 0x0102040810204080u >> 56;
    }
  });
}

}  // namespace

template <>
void run(const job::ReluMask& job) {
  const auto write =
      job.terms.type == Number::kDouble ? write_relu_mask<double> : write_relu_mask<float>;
  const Tiling tiling(job.terms, /*joins_heads=*/true);
  parallel_for(job.members, grain_for(job.terms.inner * size_of(job.terms.type)),
               [&](int64_t begin, int64_t end) {
                 for (int64_t member = begin; member < end; ++member) write(job, tiling, member);
               });
}

template <>
void run(const Job& job) {
  const auto visit_one = job.terms.type == Number::kDouble ? visit<double> : visit<float>;
  const Tiling tiling(job.terms, /*joins_heads=*/true);
  const int64_t row_bytes = greater<int64_t>(kCacheLine, job.terms.inner * size_of(job.terms.type));
  parallel_for(
      job.terms.outer * job.members, grain_for(row_bytes), [&](int64_t begin, int64_t end) {
        for (int64_t o = begin / job.members, k = begin % job.members, i = begin; i < end; ++i) {
          visit_one(job, tiling, o, k);
          if (++k == job.members) k = 0, ++o;
        }
      });
}

}  // namespace torchmask::cpu
