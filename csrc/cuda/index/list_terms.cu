// One result for each member: its weighted row, or a dot product with it. These are the gradients
// of a reduction by its values and by its weights.
#include "terms.cuh"

namespace torchmask::cuda {
namespace {

using Job = job::ListTerms;

inline int next_power_of_two(int64_t n) { return n <= 1 ? 1 : 2 << (63 - __builtin_clzll(n - 1)); }

// For shuffles within a team of adjacent lanes, whose size is a power of two.
__device__ inline unsigned team_lanes(int size) { return low_bits(size) << (lane() & -size); }

// A team of `lanes` lanes goes along one part of one member's row.
template <class Type, int N, bool kGated>
__global__ __launch_bounds__(kThreads) void list_terms_kernel(const __grid_constant__ Job job,
                                                              const Divider lanes,
                                                              const Divider parts,
                                                              const Divider members) {
  using F = typename Type::F;
  constexpr int kPieces = kGated ? tuning::kTermVectors / 2 : tuning::kTermVectors;
  using Own = Columns<N, kPieces>;
  const job::Terms& terms = job.terms;
  const auto [team, thread] = lanes.divide(grid_thread());
  const auto [place, part] = parts.divide(team);
  const auto [o, k] = members.divide(place);
  if (o >= terms.outer) return;
  const int64_t j = job.order[k], slot = o * job.members + j;
  const int64_t group = job.ids[j], source = terms.sources[j];
  F weight = terms.weights.of<F>(j);
  const F gate_weight = kGated ? terms.gate.weights.of<F>(j) : 1;
  const bool exists = group != kNoRow && source != kNoRow;
  if (!exists) weight = 0;

  F dot = 0;
  const int64_t end = lesser(terms.inner, (part + 1) * Job::kPartWidth) / N;
#pragma unroll 1
  for (int64_t first = part * (Job::kPartWidth / N) + thread; first < end;
       first += kPieces * lanes.value()) {
    const Own columns(first, lanes.value(), end);
    const auto load = [&, o = o](const job::Rows& rows, int64_t row, bool wanted) {
      return columns.template load<Type>(rows.data, rows.start(o, row), exists && wanted);
    };
    const auto values = load(terms.values, source, true);
    const auto factors = load(job.factors, group, job.factors.data);
    const auto by_group = load(terms.gate.by_group, group, kGated);
    const auto by_source = load(terms.gate.by_source, source, kGated);
    F results[Own::kCount];
#pragma unroll
    for (int e = 0; e < Own::kCount; ++e) {
      results[e] = values[e] * (job.factors.data ? factors[e] : weight);
      if (kGated && !passes<Type>(terms.gate, by_group[e], by_source[e], gate_weight))
        results[e] = 0;
      dot += results[e];
    }
    if (!job.factors.data)
      columns.store(job.output, slot * terms.inner, Own::template round<Type>(results));
  }
  if (!job.factors.data) return;
  for (int distance = 1; distance < lanes.value(); distance *= 2)
    dot += __shfl_xor_sync(team_lanes(lanes.value()), dot, distance);
  if (thread == 0) static_cast<F*>(job.output)[slot * parts.value() + part] = dot;
}

}  // namespace

template <>
void run(const Job& job, const Queue& queue) {
  with_pieces(job.terms, job.factors, nullptr, job.output, [&](auto type, auto n) {
    using Type = decltype(type);
    constexpr int N = decltype(n)::value;
    if constexpr (std::is_floating_point_v<typename Type::F>) {
      const int lanes = next_power_of_two(
          lesser<int64_t>(kWarp, ceil_div(job.terms.inner / N, tuning::kTermVectors)));
      launch(queue,
             job.terms.gate.by_group.data ? list_terms_kernel<Type, N, true>
                                          : list_terms_kernel<Type, N, false>,
             ceil_div(job.terms.outer * job.members * job.parts() * lanes, kThreads), job,
             Divider(lanes), Divider(job.parts()), Divider(job.members));
    }
  });
}

}  // namespace torchmask::cuda
