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
#pragma omp simd
    for (int c = 0; c < n_; ++c) {
      const F value = values[c];  // A conditional load would stop the loop from vectorising.
      term_[c] = attains(term[c], result[c]) ? value : 0;
    }
    return term_;
  }

 private:
  const job::Terms& terms_;
  int64_t o_, first_;
  int n_;
  alignas(64) F term_[kTile];
};

struct Identity {
  int64_t operator[](int64_t i) const { return i; }
};

// Calls `body` with the list as a typed pointer, so that its loops do not branch on the type.
template <class Body>
void with_entries(const Integers& list, const Body& body) {
  if (!list.data) return body(Identity{});
  list.wide ? body(static_cast<const int64_t*>(list.data))
            : body(static_cast<const int32_t*>(list.data));
}

// Reduces segments of outer row `o`.
template <class F>
class Reducer {
 public:
  Reducer(const job::Reduce& job, int64_t o)
      : job_(job), terms_(job.terms), o_(o), size_(size_of(job.terms.type)) {}

  void operator()(const Segment& segment) {
    for (first_ = 0; first_ < terms_.inner; first_ += kTile) {
      n_ = overlap(first_, kTile, terms_.inner);
      reduce_tile(segment);
    }
  }

 private:
  // Columns [first_, first_ + n_).
  void reduce_tile(Segment segment) {
    const int64_t start = (o_ * job_.segments.rows + segment.row) * terms_.inner + first_;
    const int64_t begin = segment.begin, length = segment.length();
    state_ = must_narrow_ ? buffer_ : static_cast<F*>(job_.output) + start;
    const LooseEnds members = segment.climb(job_.levels > 0, job_.segments.node_span);
    const void* base =
        job_.includes_base ? static_cast<const char*>(job_.base) + start * size_ : nullptr;
    terms_.gate.by_group.data ? take_gated(members, job_.segments.keys[begin])
                              : take_members(members, base);

    const F* level = static_cast<const F*>(job_.tree);
    int64_t nodes = job_.segments.members;
    for (int height = 1; segment.length() > 0; ++height) {
      nodes /= kFanOut;
      const LooseEnds ends = segment.climb(height < job_.levels, job_.segments.node_span);
      for (int i = 0; i < ends.count; ++i)
        rows_[i] = level + (o_ * nodes + ends[i]) * terms_.inner + first_;
      fold(kAccumulator, nullptr, ends.count, /*is_first=*/false);
      level += terms_.outer * nodes * terms_.inner;
    }

    if (job_.reduction == Reduction::kMean) {
      for (int c = 0; c < n_; ++c) state_[c] = mean_of(state_[c], length + job_.includes_base);
    }
    if (must_narrow_) narrow(terms_.type, state_, n_, job_.output, start);
  }

  static constexpr Number kAccumulator = std::is_integral_v<F> ? Number::kInt64
                                         : sizeof(F) == 4      ? Number::kFloat
                                                               : Number::kDouble;

  void fold(Number type, const F* weights, int count, bool is_first) {
    folds_[static_cast<int>(type)](job_.reduction, rows_, weights, count, n_, is_first, state_);
  }

  // Points rows_ at the members' values, and prefetches those of the members that follow.
  template <class Order, class Sources>
  void find_rows(const LooseEnds ends, Order order, Sources sources) {
    constexpr bool kHasOrder = std::is_pointer_v<Order>, kHasSources = std::is_pointer_v<Sources>;
    const char* values = static_cast<const char*>(terms_.values.data);
    const int64_t origin = (terms_.values.start(o_, 0) + first_) * size_,
                  stride = terms_.values.row_stride * size_, last = job_.segments.members - 1;
    const int ahead_bytes = lesser<int>(n_ * size_, tuning::kRowStartBytes);
    const auto find = [&](int i, int64_t k) {
      const int64_t source = sources[order[k]];
      rows_[i] = kHasSources && source == kNoRow ? static_cast<const void*>(kZeros)
                                                 : values + origin + source * stride;
      if constexpr (kHasOrder || kHasSources) {
        const int64_t next = origin + sources[order[lesser(k + tuning::kRowsAhead, last)]] * stride;
        prefetch(values, next);
        for (int byte = kCacheLine; byte < ahead_bytes; byte += kCacheLine)
          prefetch(values, next + byte);
      }
      if constexpr (kHasOrder && kHasSources)
        prefetch(sources + order[lesser(k + 2 * tuning::kRowsAhead, last)], 0);
    };
    for (int i = 0; i < ends.head; ++i) find(i, ends.head_begin + i);
    for (int i = ends.head; i < ends.count; ++i) find(i, ends.tail_begin + (i - ends.head));
  }

  // Folds the members into the state, and the row of the base too, if there is one.
  void take_members(const LooseEnds ends, const void* base) {
    const Integers order = job_.segments.order;
    const int count = ends.count;
    with_entries(order, [&](auto order) {
      with_entries(terms_.sources, [&](auto sources) { find_rows(ends, order, sources); });
    });
    for (int i = 0; i < count && terms_.weights.data; ++i)
      weights_[i] = rows_[i] == kZeros ? 1 : terms_.weights.of<F>(order[ends[i]]);
    rows_[ends.count] = base, weights_[ends.count] = 1;
    fold(terms_.type, terms_.weights.data ? weights_ : nullptr, ends.count + (base != nullptr),
         /*is_first=*/true);
  }

  __attribute__((noinline)) void take_gated(const LooseEnds& ends, int64_t group) {
    TermMaker<F> maker(terms_, o_, first_, n_);
    fold(kAccumulator, nullptr, 0, /*is_first=*/true);
    for (int i = 0; i < ends.count; ++i) {
      rows_[0] = maker.term(job_.segments.order[ends[i]], group);
      fold(kAccumulator, nullptr, 1, /*is_first=*/false);
    }
  }

  alignas(64) static constexpr F kZeros[kTile] = {};
  const job::Reduce& job_;
  const job::Terms& terms_;
  const int64_t o_;
  const int size_;
  const bool must_narrow_ = !job_.writes_accumulators && size_ != sizeof(F);
  int64_t first_;
  int n_;
  const std::array<Fold, 6>& folds_ = simd().fold;
  const void* rows_[kMostEntries];
  F weights_[kMostEntries];
  F* state_;  // In the output itself, unless that has a narrower type.
  alignas(64) F buffer_[kTile];
};

// Gives rows [begin, end) of the output, counted over all outer rows, those of the base, or zeros.
void write_base(const job::Reduce& job, int64_t begin, int64_t end) {
  const int64_t start = begin * job.row_bytes(), bytes = (end - begin) * job.row_bytes();
  char* rows = static_cast<char*>(job.output) + start;
  job.base ? memcpy(rows, static_cast<const char*>(job.base) + start, bytes)
           : memset(rows, 0, bytes);
}

// Those of one outer row. Without nodes or offsets, `begin` and `end` are positions of members.
template <class F>
void reduce_segments(const job::Reduce& job, int64_t o, int64_t begin, int64_t end) {
  const Segments& segments = job.segments;
  Reducer<F> reduce(job, o);
  for (int64_t s = begin; s < end; ++s) {
    const Segment segment = segments.node_span ? segments.node(s)
                            : segments.offsets.data
                                ? Segment{s, segments.offsets[s], segments.offsets[s + 1]}
                                : segments.run_at(s);
    if (segment.row == kNoRow) continue;
    if (segment.length() > 0) {
      reduce(segment);
    } else if (job.base != job.output) {
      write_base(job, o * segments.rows + s, o * segments.rows + s + 1);
    }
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
  const Segments& segments = job.segments;
  const bool visits_all = segments.node_span || segments.offsets.data;
  if (!visits_all && job.base != job.output) {
    parallel_for(job.terms.outer * segments.rows, grain_for(job.row_bytes()),
                 [&](int64_t begin, int64_t end) { write_base(job, begin, end); });
  }
  const int64_t count = visits_all ? segments.rows : segments.members;
  if (count == 0) return;
  const int64_t entries = 1 + lesser<int64_t>(kFanOut, segments.members / count);
  const int64_t grain = grain_for(greater<int64_t>(kCacheLine, job.row_bytes()) * entries);
  with_accumulator(job.terms.type, [&](auto zero) {
    parallel_for(job.terms.outer * count, grain, [&](int64_t begin, int64_t end) {
      for (int64_t o = begin / count; o * count < end; ++o) {
        reduce_segments<decltype(zero)>(job, o, greater<int64_t>(0, begin - o * count),
                                        lesser(count, end - o * count));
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
