// SDDMM, and the terms of a reduction written out member by member.
#include "../prefetch.h"
#include "terms.h"

namespace torchmask::cpu {
namespace {

using Job = job::Sddmm;

int64_t end_of(const job::Ends& ends, const Job& job, int64_t position) {
  return ends.rows[ends.are_sorted ? position : job.order[position]];
}

void prefetch_row(const job::Rows& rows, const job::Terms& terms, int64_t o, int64_t row) {
  const int size = size_of(terms.type);
  const int64_t bytes =
      rows.data && row != kNoRow ? lesser(terms.inner * size, tuning::kRowStartBytes) : 0;
  for (int byte = 0; byte < bytes; byte += kCacheLine)
    prefetch(rows.data, rows.start(o, row) * size + byte);
}

template <class F>
void visit(const Job& job, int64_t o, int64_t position) {
  const job::Terms& terms = job.terms;
  const int64_t ahead = lesser(position + tuning::kRowsAhead, job.members - 1);
  prefetch_row(job.form == Job::kAdditive ? terms.slopes.by_source : terms.values, terms, o,
               end_of(terms.sources, job, ahead));
  const int64_t member = job.order[position], group = end_of(job.groups, job, position),
                source = end_of(terms.sources, job, position);
  const int64_t parts = job.parts(), width = terms.head_width();
  F* dots = static_cast<F*>(job.output);
  if (job.form != Job::kTerms) {
    dots += member * terms.heads * parts;
    std::fill_n(dots, terms.heads * parts, 0);
    if (group == kNoRow || source == kNoRow) return;
  }
  for_each_tile_of_a_head(terms, o, [&](const Columns& at) {
    TermMaker<F> maker(terms, at);
    if (job.form == Job::kTerms) {
      return narrow(terms.type, maker.term(member, group, source), at.n, job.output,
                    (o * job.members + member) * terms.inner + at.first);
    }
    alignas(64) F buffer[kTile], value_buffer[kTile];
    const F* factors =
        maker.row(job.form == Job::kDot ? job.factors : terms.slopes.by_group, group, buffer);
    if (job.form == Job::kAdditive) {
      const F* others = maker.row(terms.slopes.by_source, source, value_buffer);
      for (int c = 0; c < at.n; ++c) buffer[c] = factors[c] + others[c];
      factors = buffer;
    }
    const F* values = maker.row(terms.values, source, value_buffer);
    for (int c = 0; c < at.n; ++c) buffer[c] = values[c] * factors[c];
    const F* products = maker.sloped(buffer, member, group, source);
    F dot = 0;
#pragma omp simd reduction(+ : dot)
    for (int c = 0; c < at.n; ++c) dot += products[c];
    dots[at.head * parts + (at.first - at.head * width) / Job::kPartWidth] += dot;
  });
}

}  // namespace

template <>
void run(const Job& job) {
  const auto visit_one = job.terms.type == Number::kDouble ? visit<double> : visit<float>;
  const int64_t row_bytes = greater<int64_t>(kCacheLine, job.terms.inner * size_of(job.terms.type));
  parallel_for(
      job.terms.outer * job.members, grain_for(row_bytes), [&](int64_t begin, int64_t end) {
        for (int64_t o = begin / job.members, k = begin % job.members, i = begin; i < end; ++i) {
          visit_one(job, o, k);
          if (++k == job.members) k = 0, ++o;
        }
      });
}

}  // namespace torchmask::cpu
