// The segmented reduction. A team of threads takes one segment, and each thread some of its
// columns. Where rows are narrow and segments long, several layers of threads take turns along the
// segment, and are joined by shuffles.
#include "terms.cuh"

namespace torchmask::cuda {
namespace {

using Job = job::Reduce;

struct Teams {
  Divider across;  // Threads that share a row.
  Divider layers, segments;
};

template <class Type, int N>
constexpr int kPieces = N > 1 ? tuning::kReduceVectors : lesser<int>(8, 32 / sizeof(BitsOf<Type>));

// Replaces each position by the number there. One test for all keeps their loads in flight at once.
template <int kBatch>
__device__ void look_up(const Integers& list, int64_t (&positions)[kBatch]) {
  const auto read = [&](const auto* numbers) {
#pragma unroll
    for (int u = 0; u < kBatch; ++u) positions[u] = numbers[positions[u]];
  };
  if (!list.data) return;
  list.wide ? read(static_cast<const int64_t*>(list.data))
            : read(static_cast<const int32_t*>(list.data));
}

// One thread's part of one segment.
template <class Type, int N, bool kGated>
class Reducer {
  using F = typename Type::F;
  using Own = Columns<N, kPieces<Type, N>>;
  using Elements = typename Own::template Elements<Type>;
  static constexpr int kCount = Own::kCount;

 public:
  __device__ Reducer(const Job& job, const Own& columns, int64_t o, int layer, int layers)
      : job_(job), columns_(columns), o_(o), layer_(layer), layers_(layers) {
#pragma unroll
    for (int e = 0; e < kCount; ++e) state[e] = identity_of<F>(job.reduction);
  }

  __device__ void take_members(const LooseEnds& ends, int64_t group) {
    constexpr int kBatch = kGated ? tuning::kReduceMembers / 2 : tuning::kReduceMembers;
    const job::Terms& terms = job_.terms;
    const job::Gate& gate = terms.gate;
    Elements by_group;
    if (kGated) by_group = load(gate.by_group, group, true);

#pragma unroll 1
    for (int first = layer_; first < ends.count; first += kBatch * layers_) {
      const auto exists = [&](int u) { return first + u * layers_ < ends.count; };
      int64_t members[kBatch], sources[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) members[u] = ends[exists(u) ? first + u * layers_ : first];
      look_up(job_.segments.order, members);
      F weights[kBatch], gate_weights[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        sources[u] = members[u];
        weights[u] = terms.weights.of<F>(members[u]);
        if (kGated) gate_weights[u] = gate.weights.of<F>(members[u]);
      }
      look_up(terms.sources, sources);

      Elements values[kBatch], by_source[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const bool reads = exists(u) && sources[u] != kNoRow;
        values[u] = load(terms.values, sources[u], reads && !(kGated && terms.counts_ties));
        if (kGated) by_source[u] = load(gate.by_source, sources[u], reads);
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (!exists(u)) break;
        if (sources[u] == kNoRow) weights[u] = gate_weights[u] = 1;  // They may be NaN.
        fold([&](int e) {
          const F term = times(values[u][e], weights[u]);
          if constexpr (kGated) {
            const bool passed = passes<Type>(gate, by_group[e], by_source[u][e], gate_weights[u]);
            return !passed ? F{0} : terms.counts_ties ? F{1} : term;
          } else {
            return term;
          }
        });
      }
    }
  }

  // `level` is [outer, nodes, inner].
  __device__ void take_nodes(const LooseEnds& ends, const F* level, int64_t nodes) {
#pragma unroll 2
    for (int i = layer_; i < ends.count; i += layers_) {
      const auto node = columns_.template load<Accumulator<Type>>(
          level, (o_ * nodes + ends[i]) * job_.terms.inner);
      fold([&](int e) { return node[e]; });
    }
  }

  // Leaves the result in every layer.
  __device__ void join_layers(int across) {
#pragma unroll 1
    for (int distance = across; distance < across * layers_; distance *= 2) {
      fold(
          [&](int e) { return __shfl_xor_sync(team_lanes(across * layers_), state[e], distance); });
    }
  }

  template <class Term>
  __device__ void fold(const Term& term) {
    if (kGated || is_sum(job_.reduction)) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) state[e] = plus<F>(state[e], term(e));
    } else {
#pragma unroll
      for (int e = 0; e < kCount; ++e)
        state[e] = extreme<F>(job_.reduction == Reduction::kMax, state[e], term(e));
    }
  }

  F state[kCount];

 private:
  __device__ Elements load(const job::Rows& rows, int64_t row, bool exists) const {
    return columns_.template load<Type>(rows.data, rows.start(o_, row), exists);
  }

  const Job& job_;
  const Own& columns_;
  int64_t o_;
  int layer_, layers_;
};

template <class Type, int N, bool kGated>
__global__ __launch_bounds__(kThreads, tuning::kReduceThreads / kThreads) void reduce_kernel(
    const __grid_constant__ Job job, const __grid_constant__ Teams teams) {
  using F = typename Type::F;
  using Own = Columns<N, kPieces<Type, N>>;
  const int64_t inner = job.terms.inner;
  const auto [stack, thread] = teams.across.divide(grid_thread());
  const auto [team, layer] = teams.layers.divide(stack);
  const auto [o, s] = teams.segments.divide(team);
  if (o >= job.terms.outer) return;
  Segment segment = job.segments[s];
  const int64_t length = segment.length();
  if (segment.row == kNoRow || (length == 0 && job.base == job.output)) return;

  const Own columns(thread, teams.across.value(), inner / N);
  const int64_t start = (o * job.segments.rows + segment.row) * inner;
  const bool includes_base = !kGated && job.includes_base;
  const auto base = columns.template load<Type>(
      job.base, start, !kGated && job.base && (includes_base || length == 0));
  if (length == 0 && !kGated) {
    if (layer == 0) columns.store(job.output, start, base);
    return;
  }

  Reducer<Type, N, kGated> reducer(job, columns, o, layer, teams.layers.value());
  const int64_t group = kGated ? job.segments.group_of(segment) : 0;
  reducer.take_members(segment.climb(job.levels > 0), group);
  const F* level = static_cast<const F*>(job.tree);
  int64_t nodes = job.segments.members;
#pragma unroll 1
  for (int height = 1; segment.length() > 0; ++height) {
    nodes = static_cast<uint64_t>(nodes) / kFanOut;
    reducer.take_nodes(segment.climb(height < job.levels), level, nodes);
    level += job.terms.outer * nodes * inner;
  }
  reducer.join_layers(teams.across.value());
  if (layer != 0) return;

  if (includes_base) reducer.fold([&](int e) { return base[e]; });
  if (!kGated && job.reduction == Reduction::kMean) {
#pragma unroll
    for (F& sum : reducer.state) sum = mean_of(sum, length + includes_base);
  }
  if (job.writes_accumulators) {
    columns.store(job.output, start, Own::template round<Accumulator<Type>>(reducer.state));
  } else {
    columns.store(job.output, start, Own::template round<Type>(reducer.state));
  }
}

template <class Type, int N>
void launch_reduce(const Job& job, const Queue& queue) {
  const Segments& segments = job.segments;
  int64_t across = ceil_div(job.terms.inner / N, kPieces<Type, N>);
  // As many layers as fit a warp and have a batch each, in a segment of the mean length.
  int layers = 1;
  const int64_t batches = segments.members / segments.count() / tuning::kReduceMembers;
  while (across * layers <= kWarp / 2 && layers * 2 <= batches) layers *= 2;
  if (layers > 1) across = next_power_of_two(across);

  auto kernel = reduce_kernel<Type, N, false>;
  if constexpr (std::is_floating_point_v<typename Type::F>) {
    if (job.terms.gate.by_group.data) kernel = reduce_kernel<Type, N, true>;
  }
  launch(queue, kernel, ceil_div(job.terms.outer * segments.count() * layers * across, kThreads),
         job, Teams{Divider(across), Divider(layers), Divider(segments.count())});
}

}  // namespace

template <>
void run(const Job& job, const Queue& queue) {
  with_pieces(job.terms, {}, job.base, job.output, [&](auto type, auto n) {
    launch_reduce<decltype(type), decltype(n)::value>(job, queue);
  });
}

}  // namespace torchmask::cuda
