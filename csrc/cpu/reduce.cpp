// The segmented reduction and its gradients, a tile of columns at a time. A segment is reduced by
// one thread, so no result depends on the number of threads.
#include "numbers.h"
#include "prefetch.h"

namespace torchmask::cpu {
namespace {

// Makes the terms of members, for columns [first, first + n) of outer row `o`.
template <class F>
class TermMaker {
 public:
  TermMaker(const job::Terms& terms, int64_t o, int64_t first, int n)
      : terms_(terms), o_(o), first_(first), n_(n) {}

  // The result lasts until the next call.
  const F* term(int64_t member, int64_t group) {
    const int64_t source = terms_.sources[member];
    const F* values = row(terms_.values, source, term_);
    if (terms_.weights.data && source != kNoRow) {
      const F weight = terms_.weights.of<F>(member);
      for (int c = 0; c < n_; ++c) term_[c] = times(values[c], weight);
      values = term_;
    }
    if (!terms_.gate.by_group.data) return values;
    if (terms_.counts_ties) std::fill_n(term_, n_, 1);
    return gated(values, member, group, source);
  }

  // Zeros for kNoRow.
  const F* row(const job::Rows& rows, int64_t r, F* buffer) const {
    if (r != kNoRow && rows.data)
      return widen(terms_.type, rows.data, rows.start(o_, r) + first_, n_, buffer);
    std::fill_n(buffer, n_, 0);
    return buffer;
  }

  // `values`, with zeros where the gate is shut.
  __attribute__((noinline)) const F* gated(const F* values, int64_t member, int64_t group,
                                           int64_t source) {
    const job::Gate& gate = terms_.gate;
    alignas(64) F group_buffer[kTile], source_buffer[kTile], weighted[kTile], rounded[kTile];
    const F *result = row(gate.by_group, group, group_buffer),
            *term = row(gate.by_source, source, source_buffer);
    if (!gate.result_is_by_group) std::swap(result, term);
    if (gate.weights.data && source != kNoRow) {
      const F weight = gate.weights.of<F>(member);
      for (int c = 0; c < n_; ++c) weighted[c] = times(term[c], weight);
      narrow(terms_.type, weighted, n_, rounded, 0);
      term = widen(terms_.type, rounded, 0, n_, weighted);
    }
    for (int c = 0; c < n_; ++c) term_[c] = attains(term[c], result[c]) ? values[c] : 0;
    return term_;
  }

  __attribute__((always_inline)) void prefetch_values(int64_t member) const {
    const int size = size_of(terms_.type);
    const uint64_t start = (terms_.values.start(o_, terms_.sources[member]) + first_) * size;
    for (int byte = 0; byte < lesser<int>(n_ * size, tuning::kRowStartBytes); byte += kCacheLine) {
      prefetch(terms_.values.data, start + byte);
    }
  }

 private:
  const job::Terms& terms_;
  int64_t o_, first_;
  int n_;
  alignas(64) F term_[kTile];
};

template <class F>
void fold(Reduction reduction, const F* __restrict term, int n, F* __restrict state) {
  if (reduction == Reduction::kMax) {
    for (int c = 0; c < n; ++c) state[c] = extreme(true, state[c], term[c]);
  } else if (reduction == Reduction::kMin) {
    for (int c = 0; c < n; ++c) state[c] = extreme(false, state[c], term[c]);
  } else if constexpr (std::is_integral_v<F>) {
    for (int c = 0; c < n; ++c) state[c] = plus(state[c], term[c]);
  } else if (n < tuning::kShortRow) {
    for (int c = 0; c < n; ++c) state[c] += term[c];
  } else {
    std::get<Arithmetic<F>>(simd().arithmetic).add(state, term, n, state);
  }
}

template <class F>
void reduce_tile(const job::Reduce& job, int64_t o, Segment segment, int64_t first, int n) {
  const job::Terms& terms = job.terms;
  const Segments& segments = job.segments;
  const int64_t start = (o * segments.rows + segment.row) * terms.inner + first;
  const int64_t length = segment.length(), group = segments.group_of(segment);
  alignas(64) F state[kTile], buffer[kTile];
  std::fill_n(state, n, identity_of<F>(job.reduction));

  TermMaker<F> maker(terms, o, first, n);
  const LooseEnds members = segment.climb(job.levels > 0);
  for (int i = 0; i < members.count; ++i) {
    const int64_t k = members[i], ahead = k + tuning::kRowsAhead;
    if (ahead < segments.members) maker.prefetch_values(segments.order[ahead]);
    fold(job.reduction, maker.term(segments.order[k], group), n, state);
  }
  const F* level = static_cast<const F*>(job.tree);
  int64_t nodes = segments.members;
  for (int height = 1; segment.length() > 0; ++height) {
    nodes /= kFanOut;
    const LooseEnds ends = segment.climb(height < job.levels);
    for (int i = 0; i < ends.count; ++i) {
      fold(job.reduction, level + (o * nodes + ends[i]) * terms.inner + first, n, state);
    }
    level += terms.outer * nodes * terms.inner;
  }

  if (job.includes_base)
    fold(job.reduction, widen(terms.type, job.base, start, n, buffer), n, state);
  if (job.reduction == Reduction::kMean) {
    for (int c = 0; c < n; ++c) state[c] = mean_of(state[c], length + job.includes_base);
  }
  if (job.writes_accumulators) {
    std::copy_n(state, n, static_cast<F*>(job.output) + start);
  } else {
    narrow(terms.type, state, n, job.output, start);
  }
}

template <class F>
void reduce_segment(const job::Reduce& job, int64_t o, const Segment& segment) {
  const int64_t inner = job.terms.inner;
  if (segment.row == kNoRow) return;
  if (segment.length() > 0) {
    for (int64_t c = 0; c < inner; c += kTile)
      reduce_tile<F>(job, o, segment, c, overlap(c, kTile, inner));
  } else if (job.base != job.output) {
    const int64_t bytes = inner * (job.writes_accumulators ? sizeof(F) : size_of(job.terms.type));
    const int64_t start = (o * job.segments.rows + segment.row) * bytes;
    char* row = static_cast<char*>(job.output) + start;
    job.base ? memcpy(row, static_cast<const char*>(job.base) + start, bytes)
             : memset(row, 0, bytes);
  }
}

template <class F>
void list_term(const job::ListTerms& job, int64_t o, int64_t member) {
  const job::Terms& terms = job.terms;
  const int64_t slot = o * job.members + member, group = job.ids[member],
                source = terms.sources[member];
  F* dots = static_cast<F*>(job.output);
  if (job.factors.data) std::fill_n(dots + slot * job.parts(), job.parts(), 0);
  for (int64_t first = 0; first < terms.inner; first += kTile) {
    const int n = overlap(first, kTile, terms.inner);
    TermMaker<F> maker(terms, o, first, n);
    if (!job.factors.data) {
      narrow(terms.type, maker.term(member, group), n, job.output, slot * terms.inner + first);
    } else if (group != kNoRow && source != kNoRow) {
      alignas(64) F value_buffer[kTile], buffer[kTile];
      const F* values = maker.row(terms.values, source, value_buffer);
      const F* products = maker.row(job.factors, group, buffer);
      for (int c = 0; c < n; ++c) buffer[c] = times(values[c], products[c]);
      products = terms.gate.by_group.data ? maker.gated(buffer, member, group, source) : buffer;
      F dot = 0;
#pragma omp simd reduction(+ : dot)
      for (int c = 0; c < n; ++c) dot += products[c];
      dots[slot * job.parts() + first / job.kPartWidth] += dot;
    }
  }
}

}  // namespace

template <>
void run(const job::Reduce& job) {
  const int64_t count = job.segments.count();
  const int64_t row_bytes = greater<int64_t>(kCacheLine, job.terms.inner * size_of(job.terms.type));
  const int64_t entries = 1 + lesser<int64_t>(kFanOut, job.segments.members / count);
  with_accumulator(job.terms.type, [&](auto zero) {
    parallel_for(job.terms.outer * count, grain_for(row_bytes * entries),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t o = begin / count, s = begin % count, i = begin; i < end; ++i) {
                     reduce_segment<decltype(zero)>(job, o, job.segments[s]);
                     if (++s == count) s = 0, ++o;
                   }
                 });
  });
}

template <>
void run(const job::ListTerms& job) {
  const auto list = job.terms.type == Number::kDouble ? list_term<double> : list_term<float>;
  const int64_t row_bytes = greater<int64_t>(kCacheLine, job.terms.inner * size_of(job.terms.type));
  parallel_for(
      job.terms.outer * job.members, grain_for(row_bytes), [&](int64_t begin, int64_t end) {
        for (int64_t o = begin / job.members, k = begin % job.members, i = begin; i < end; ++i) {
          list(job, o, job.order[k]);
          if (++k == job.members) k = 0, ++o;
        }
      });
}

}  // namespace torchmask::cpu
