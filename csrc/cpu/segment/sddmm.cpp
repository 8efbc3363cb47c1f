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

template <class T>
void copy_row(const T* row, int width, T* target) {
  width == 1 ? void(*target = *row) : void(memcpy(target, row, width * sizeof(T)));
}

// Writes the terms of `count` consecutive positions. One narrow row would not pay for the calls
// that a tile takes, so their rows are laid end to end in one. T holds an element.
template <class T, class F>
void write_narrow_terms(const Job& job, int64_t o, int64_t first, int count) {
  constexpr int kMost = tuning::kNarrowTermElements;
  const job::Terms& terms = job.terms;
  const job::Slopes& slopes = terms.slopes;
  const int width = terms.inner, n = count * width;
  int64_t members[kMost], sources[kMost], lefts[kMost];
  for (int k = 0; k < count; ++k) {
    const int64_t group = end_of(job.groups, job, first + k);
    members[k] = job.order[first + k];
    sources[k] = group == kNoRow ? kNoRow : end_of(terms.sources, job, first + k);
    const bool reads_left = sources[k] != kNoRow || slopes.are_ties();
    lefts[k] = !reads_left ? kNoRow : slopes.left_is_by_member ? members[k] : group;
  }
  alignas(64) T stored[3][kMost];
  alignas(64) F widened[3][kMost], results[kMost];
  const auto gather = [&](int operand, const job::Rows rows, const int64_t* ids) {
    static constexpr T kZeros[tuning::kNarrowTermWidth] = {};
    for (int k = 0; k < count; ++k) {
      const T* row = ids[k] == kNoRow || !rows.data
                         ? kZeros
                         : static_cast<const T*>(rows.data) + rows.start(o, ids[k]);
      copy_row(row, width, stored[operand] + k * width);
    }
    return widen(terms.type, stored[operand], 0, n, widened[operand]);
  };

  const F* values = gather(0, terms.values, sources);
  if (terms.weights.data) {
    const int heads = terms.heads, head_width = terms.head_width();
    for (int k = 0, c = 0; k < count; ++k) {
      for (int head = 0; head < heads; ++head) {
        const F weight = sources[k] == kNoRow ? 1 : terms.weights.of<F>(members[k], head);
        for (const int end = c + head_width; c < end; ++c) results[c] = values[c] * weight;
      }
    }
    values = results;
  }
  if (slopes.kind) {
    const F *left = gather(1, slopes.left, lefts), *right = gather(2, slopes.right, sources);
    slopes.with_kind([&](auto kind) {
#pragma omp simd
      for (int c = 0; c < n; ++c) {
        results[c] = slopes.times<decltype(kind)::value>(values[c], left[c], right[c], false,
                                                         [](F x) { return x; });
      }
    });
    values = results;
  }
  T* output = static_cast<T*>(job.output) + o * job.members * width;
  if (!job.order.data) return narrow(terms.type, values, n, output, first * width);
  narrow(terms.type, values, n, stored[1], 0);
  for (int k = 0; k < count; ++k)
    copy_row(stored[1] + k * width, width, output + members[k] * width);
}

bool has_narrow_terms(const Job& job) {
  const job::Terms& terms = job.terms;
  return job.form == Job::kTerms && terms.inner <= tuning::kNarrowTermWidth &&
         !(terms.counts_ties || terms.slopes.bits || terms.slopes.weights.data);
}

void write_all_narrow_terms(const Job& job) {
  const int size = size_of(job.terms.type), step = tuning::kNarrowTermElements / job.terms.inner;
  const auto write = size == 2   ? write_narrow_terms<uint16_t, float>
                     : size == 4 ? write_narrow_terms<float, float>
                                 : write_narrow_terms<double, double>;
  const int64_t batches = ceil_div(job.members, step);
  parallel_for(job.terms.outer * batches, grain_for(2 * tuning::kNarrowTermElements * size),
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   const int64_t first = i % batches * step;
                   write(job, i / batches, first, overlap(first, step, job.members));
                 }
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
  if (has_narrow_terms(job)) return write_all_narrow_terms(job);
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
