// SpMM, as a segmented reduction. A segment is reduced by one thread, so no result depends on the
// number of threads.
#include "terms.h"

namespace torchmask::cpu {
namespace {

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
class SegmentReducer {
 public:
  SegmentReducer(const job::Spmm& job, int64_t o)
      : job_(job), terms_(job.terms), o_(o), size_(size_of(job.terms.type)) {}

  void operator()(const Segment& segment) {
    tiling_.for_each(o_, [&](const Columns& columns) {
      at_ = columns;
      reduce_tile(segment);
    });
  }

 private:
  void reduce_tile(Segment segment) {
    const int64_t start = (o_ * job_.segments.rows + segment.row) * terms_.inner + at_.first;
    const int64_t begin = segment.begin, length = segment.length();
    state_ = must_narrow_ ? buffer_ : static_cast<F*>(job_.output) + start;
    const HeadAndTail members = segment.climb(job_.levels > 0, job_.segments.block_span);
    const void* base =
        job_.includes_base ? static_cast<const char*>(job_.base) + start * size_ : nullptr;
    is_weighted_ ? take_members(members, base)
                 : take_messages(members, job_.segments.keys[begin], base);

    const F* level = static_cast<const F*>(job_.tree);
    int64_t blocks = job_.segments.members;
    for (int height = 1; segment.length() > 0; ++height) {
      blocks /= kFanOut;
      const HeadAndTail ends = segment.climb(height < job_.levels, job_.segments.block_span);
      for (int i = 0; i < ends.count; ++i)
        rows_[i] = level + (o_ * blocks + ends[i]) * terms_.inner + at_.first;
      fold(kAccumulator, nullptr, ends.count, /*is_first=*/false);
      level += terms_.outer * blocks * terms_.inner;
    }

    if (job_.reduction == Reduction::kMean) {
      for (int c = 0; c < at_.n; ++c) state_[c] = mean_of(state_[c], length + job_.includes_base);
    }
    if (must_narrow_) narrow(terms_.type, state_, at_.n, job_.output, start);
  }

  static constexpr Number kAccumulator = std::is_integral_v<F> ? Number::kInt64
                                         : sizeof(F) == 4      ? Number::kFloat
                                                               : Number::kDouble;

  void fold(Number type, const F* weights, int count, bool is_first) {
    folds_[static_cast<int>(type)](job_.reduction, rows_, weights, count, at_.n, is_first, state_);
  }

  // Points rows_ at the members' values, and prefetches those of the members that follow.
  template <class Order, class Sources>
  void find_rows(const HeadAndTail ends, Order order, Sources sources) {
    constexpr bool kHasOrder = std::is_pointer_v<Order>, kHasSources = std::is_pointer_v<Sources>;
    const char* values = static_cast<const char*>(terms_.values.data);
    const int64_t origin = (terms_.values.start(o_, 0) + at_.first) * size_,
                  stride = terms_.values.row_stride * size_, last = job_.segments.members - 1;
    const int ahead_bytes = lesser<int>(at_.n * size_, tuning::kRowStartBytes);
    const auto find = [&](int i, int64_t k) {
      const int64_t source = sources[order[k]];
      rows_[i] = kHasSources && source == kNoRow ? static_cast<const void*>(kZeros<F>)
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
  void take_members(const HeadAndTail ends, const void* base) {
    const Integers order = job_.segments.order;
    const int count = ends.count;
    with_entries(order, [&](auto order) {
      with_entries(terms_.sources.rows, [&](auto sources) { find_rows(ends, order, sources); });
    });
    for (int i = 0; i < count && terms_.weights.data; ++i)
      weights_[i] = rows_[i] == kZeros<F> ? 1 : terms_.weights.of<F>(order[ends[i]], at_.head);
    rows_[ends.count] = base, weights_[ends.count] = 1;
    fold(terms_.type, terms_.weights.data ? weights_ : nullptr, ends.count + (base != nullptr),
         /*is_first=*/true);
  }

  __attribute__((noinline)) void take_messages(const HeadAndTail& ends, int64_t group,
                                               const void* base) {
    TermMaker<F> maker(terms_, at_);
    rows_[0] = base;
    fold(terms_.type, nullptr, base != nullptr, /*is_first=*/true);
    for (int i = 0; i < ends.count; ++i) {
      const int64_t member = job_.segments.order[ends[i]];
      if (at_.first == 0)
        prefetch_term(lesser(ends[i] + tuning::kRowsAhead, job_.segments.members - 1));
      rows_[0] = maker.term(member, group, terms_.sources.rows[member]);
      fold(kAccumulator, nullptr, 1, /*is_first=*/false);
    }
  }

  __attribute__((always_inline)) void prefetch_term(int64_t position) const {
    const int64_t member = job_.segments.order[position], source = terms_.sources.rows[member];
    prefetch_row(terms_.values, terms_, o_, source);
    prefetch_row(terms_.message.right, terms_, o_, source);
    if (terms_.message.left_is_by_member) prefetch_row(terms_.message.left, terms_, o_, member);
  }

  const job::Spmm& job_;
  const job::Terms& terms_;
  const int64_t o_;
  const int size_;
  const bool must_narrow_ = !job_.writes_accumulators && size_ != sizeof(F);
  const bool is_weighted_ = terms_.message.kind == message::kWeighted;
  // A fold takes one weight a row, and so one head. Other messages come to it as finished terms.
  const Tiling tiling_{terms_, /*joins_heads=*/!is_weighted_};
  Columns at_;
  const std::array<Fold, 6>& folds_ = simd().fold;
  const void* rows_[kMostEntries];
  F weights_[kMostEntries];
  F* state_;  // In the output itself, unless that has a narrower type.
  alignas(64) F buffer_[kTile];
};

// Gives rows [begin, end) of the output, counted over all outer rows, those of the base, or zeros.
void write_base(const job::Spmm& job, int64_t begin, int64_t end) {
  const int64_t start = begin * job.row_bytes(), bytes = (end - begin) * job.row_bytes();
  char* rows = static_cast<char*>(job.output) + start;
  job.base ? memcpy(rows, static_cast<const char*>(job.base) + start, bytes)
           : memset(rows, 0, bytes);
}

// Reduces some segments of one outer row. Without blocks or offsets, `begin` and `end` are
// positions of members.
template <class F>
void reduce_segments(const job::Spmm& job, int64_t o, int64_t begin, int64_t end) {
  const Segments& segments = job.segments;
  SegmentReducer<F> reduce(job, o);
  for (int64_t s = begin; s < end; ++s) {
    const Segment segment = segments.block_span ? segments.block(s)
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

}  // namespace

template <>
void run(const job::Spmm& job) {
  const Segments& segments = job.segments;
  const bool visits_all = segments.block_span || segments.offsets.data;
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

}  // namespace torchmask::cpu
