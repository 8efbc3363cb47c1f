// The segmented reduction of narrow rows. If a team of threads streamed a block of members, as in
// reduce.cu, a warp's loads would lie blocks apart. Here adjacent teams take adjacent members, and
// a segmented scan by shuffles reduces the runs among them (as in Baxter's moderngpu).
//
// A warp takes one chunk of the sorted list. Its first and its last group may reach into other
// chunks, so it leaves their partial results as two carries. The next pass reduces the list of
// carries in the same way, until one chunk holds them all.
#include <utility>

#include "../support/warp.cuh"
#include "empty_groups.h"
#include "results.cuh"

namespace torchmask::cuda {
namespace {

using Job = job::Reduce;
constexpr int64_t kPastEnd = -2;

// A list like that of the members, with no order, sources or weights.
struct Carries {
  int64_t count = 0;
  int64_t *keys, *lengths;
  void* partials;  // [outer, count, inner] accumulators.
};

struct Pass {
  int team_shift;  // A team has 2^team_shift lanes.
  Divider chunks;
  Carries from, to;  // Empty in the first pass, and in the last.
};

// A lane's columns of one member, or of several that have been reduced.
template <class F, int kCount>
struct Partial {
  F values[kCount];
  int64_t length;  // Kept only for a mean.
};

template <class Type, int N, Kind kKind, bool kFromCarries>
class Scanner {
  using F = typename Type::F;
  using Own = Columns<N, kPieces<Type, N>>;
  using Stored = std::conditional_t<kFromCarries, Accumulator<Type>, Type>;
  using State = Partial<F, Own::kCount>;
  static constexpr int kBatch = tuning::kScanBatch;

 public:
  __device__ Scanner(const Job& job, const Pass& pass, int64_t o, int64_t chunk)
      : job_(job),
        pass_(pass),
        o_(o),
        chunk_(chunk),
        team_size_(1 << pass.team_shift),
        columns_(lane() & (team_size_ - 1), team_size_, job.terms.inner / N),
        live_(N > 1 ? N : (job.terms.inner + team_size_ - 1) >> pass.team_shift),
        keys_(kFromCarries ? Integers{pass.from.keys, true} : job.segments.keys),
        begin_(chunk * tuning::kScanSteps * teams()),
        length_(overlap(begin_, tuning::kScanSteps * teams(),
                        kFromCarries ? pass.from.count : job.segments.members)),
        first_key_(keys_[begin_]),
        carry_(identity()) {}

  __device__ void run() {
#pragma unroll 1
    for (int done = 0; done < length_; done += kBatch * teams()) {
      const auto place = [&](int u) { return done + u * teams() + (lane() >> pass_.team_shift); };
      int64_t keys[kBatch], sources[kBatch], lengths[kBatch];
      bool ends_run[kBatch];
      F weights[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const int64_t k = begin_ + lesser(place(u), length_ - 1);
        keys[u] = place(u) < length_ ? keys_[k] : kPastEnd;
        ends_run[u] = place(u) + 1 >= length_ || keys_[k + 1] != keys[u];
        lengths[u] = kFromCarries ? pass_.from.lengths[k] : 1;
        sources[u] = kFromCarries ? k : job_.segments.order[k];
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        weights[u] = kFromCarries ? 1 : job_.terms.weights.of<F>(sources[u]);
        if (!kFromCarries) sources[u] = job_.terms.sources[sources[u]];
      }
      typename Own::template Elements<Stored> rows[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) rows[u] = load(sources[u], keys[u] >= 0);
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (done + u * teams() >= length_) break;
        State state{{}, lengths[u]};
        const F weight = sources[u] == kNoRow ? 1 : weights[u];  // It may be NaN.
#pragma unroll
        for (int e = 0; e < Own::kCount; ++e) state.values[e] = times(rows[u][e], weight);
        scan(state, ends_run[u]);
        if (ends_run[u] && keys[u] != kPastEnd) finish(state, keys[u], place(u) == length_ - 1);
      }
    }
  }

 private:
  __device__ int teams() const { return kWarp >> pass_.team_shift; }

  __device__ State identity() const {
    State state{{}, 0};
#pragma unroll
    for (F& value : state.values) value = identity_of<F>(job_.reduction);
    return state;
  }

  __device__ auto load(int64_t source, bool exists) const {
    const job::Terms& terms = job_.terms;
    return kFromCarries
               ? columns_.template load<Stored>(
                     pass_.from.partials, (o_ * pass_.from.count + source) * terms.inner, exists)
               : columns_.template load<Stored>(terms.values.data, terms.values.start(o_, source),
                                                exists && source != kNoRow);
  }

  // Calls `body` with the same part of both states, for each part that is in use.
  template <class Body>
  __device__ void for_each_part(State& state, const State& other, const Body& body) const {
    const bool is_max = job_.reduction == Reduction::kMax;
#pragma unroll
    for (int e = 0; e < Own::kCount; ++e) {
      if (e >= live_) break;
      body(state.values[e], other.values[e],
           [&](F a, F b) { return combine(kKind, is_max, a, b); });
    }
    if (kKind == Kind::kSum && job_.reduction == Reduction::kMean)
      body(state.length, other.length, [](int64_t a, int64_t b) { return a + b; });
  }

  // Reduces each run up to this team's member. The whole warp must call this.
  __device__ void scan(State& state, bool ends_run) {
    const unsigned ends = __ballot_sync(kAllLanes, ends_run);
    const int run_start = kWarp - __clz(ends & low_bits(lane() & -team_size_));
    if (lane() < team_size_)
      for_each_part(state, carry_,
                    [](auto& own, auto carried, auto op) { own = op(carried, own); });
#pragma unroll 1
    for (int distance = team_size_; distance < kWarp; distance *= 2) {
      for_each_part(state, state, [&](auto& own, auto, auto op) {
        const auto before = __shfl_up_sync(kAllLanes, own, distance);
        if (lane() - distance >= run_start) own = op(before, own);
      });
    }
    carry_ = identity();
    if (ends >> (kWarp - 1)) return;
    for_each_part(carry_, state, [&](auto& carried, auto own, auto) {
      carried = from_lane(own, kWarp - team_size_ + lane());
    });
  }

  __device__ void finish(State& state, int64_t key, bool is_last) const {
    const bool is_first = key == first_key_;
    if (pass_.to.count == 0 || !(is_first || is_last))
      return write_result<Type, kKind>(job_, columns_, o_, key, state.values, state.length);
    if (is_first) leave(state, key, 2 * chunk_);
    if (is_last) leave(is_first ? identity() : state, key, 2 * chunk_ + 1);
  }

  __device__ void leave(const State& state, int64_t key, int64_t slot) const {
    const Carries& to = pass_.to;
    if (o_ == 0 && (lane() & (team_size_ - 1)) == 0)
      to.keys[slot] = key, to.lengths[slot] = state.length;
    columns_.store(to.partials, (o_ * to.count + slot) * job_.terms.inner,
                   Own::template round<Accumulator<Type>>(state.values));
  }

  const Job& job_;
  const Pass& pass_;
  const int64_t o_, chunk_;
  const int team_size_;
  const Own columns_;
  const int live_;  // Of a lane's columns, those that exist in any lane.
  const Integers keys_;
  const int64_t begin_;
  const int length_;
  const int64_t first_key_;
  State carry_;  // Of the run that the last step left open.
};

template <class Type, int N, Kind kKind, bool kFromCarries>
__global__ __launch_bounds__(kThreads) void scan_reduce_kernel(const __grid_constant__ Job job,
                                                               const __grid_constant__ Pass pass) {
  const auto [o, chunk] = pass.chunks.divide(grid_warp());
  if (o < job.terms.outer) Scanner<Type, N, kKind, kFromCarries>(job, pass, o, chunk).run();
}

template <class Type, int N, Kind kKind>
void launch_passes(const Job& job, const Queue& queue) {
  const job::Terms& terms = job.terms;
  Pass pass{};
  while (terms.inner > kPerVector<BitsOf<Type>> << pass.team_shift) ++pass.team_shift;
  auto kernel = scan_reduce_kernel<Type, N, kKind, false>;
  for (int64_t count = job.segments.members; count > 0; count = pass.to.count) {
    const int64_t chunks = ceil_div(count, tuning::kScanSteps * kWarp >> pass.team_shift);
    pass.chunks = Divider(chunks);
    pass.from = std::exchange(pass.to, {});
    if (const int64_t carries = 2 * chunks; chunks > 1) {
      pass.to = {carries, queue.scratch<int64_t>(carries), queue.scratch<int64_t>(carries),
                 queue.scratch<typename Type::F>(terms.outer * carries * terms.inner)};
    }
    launch(queue, kernel, ceil_div(terms.outer * chunks, kWarps), job, pass);
    kernel = scan_reduce_kernel<Type, 1, kKind, true>;
  }
}

}  // namespace

template <>
void run(const job::ScanReduce& scan, const Queue& queue) {
  const Job& job = scan.reduce;
  if (job.base != job.output) write_empty_groups(job, queue);
  with_pieces(job.terms, {}, job.base, job.output, [&](auto type, auto n) {
    using Type = decltype(type);
    is_sum(job.reduction) ? launch_passes<Type, decltype(n)::value, Kind::kSum>(job, queue)
                          : launch_passes<Type, decltype(n)::value, Kind::kExtreme>(job, queue);
  });
}

}  // namespace torchmask::cuda
