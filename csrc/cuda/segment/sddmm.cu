// SDDMM: a dot product for each member and head. The same walk over the members also writes their
// terms, which is the gradient of a reduction that has no index.
#include "terms.cuh"

namespace torchmask::cuda {
namespace {

using Job = job::Sddmm;

constexpr int kBatch = tuning::kTermVectors;

// A team of lanes takes one part of one head. Each lane has kBatch pieces in flight: of as many
// members, or of one member if the head is so wide that they fit.
struct Grid {
  Divider lanes, slices, parts, teams;
  int64_t head_pieces;
  bool is_wide;
};

// For shuffles within a team of adjacent lanes, whose size is a power of two.
__device__ inline unsigned team_lanes(int size) { return low_bits(size) << (lane() & -size); }

template <class Type, int N, bool kSloped, class Id>
__global__ __launch_bounds__(kThreads) void sddmm_kernel(const __grid_constant__ Job job,
                                                         const __grid_constant__ Grid grid) {
  using F = typename Type::F;
  using Piece = Columns<N, 1>;
  const job::Terms& terms = job.terms;
  const job::Slopes& slopes = terms.slopes;
  const int lanes = grid.lanes.value();
  const auto [team, thread] = grid.lanes.divide(grid_thread());
  const auto [place, slice] = grid.slices.divide(team);
  const auto [head, part] = grid.parts.divide(slice);
  const auto [o, batch] = grid.teams.divide(place);
  if (o >= terms.outer) return;

  const int64_t first = grid.is_wide ? batch : batch * kBatch;
  Id positions[kBatch], members[kBatch], groups[kBatch], sources[kBatch];
  F weights[kBatch], by_member[kBatch], dots[kBatch] = {};
#pragma unroll
  for (int u = 0; u < kBatch; ++u)
    members[u] = positions[u] = lesser(first + (grid.is_wide ? 0 : u), job.members - 1);
  look_up(job.order, members);
  find_ends(job.groups, positions, members, groups);
  find_ends(terms.sources, positions, members, sources);
  read_weights(terms.weights, members, head, weights);
  if (kSloped) read_weights(slopes.by_member, members, head, by_member);

  const int64_t origin = head * grid.head_pieces + part * (Job::kPartWidth / N);
  const int pieces = lesser((head + 1) * grid.head_pieces - origin, Job::kPartWidth / N);
  const int step = grid.is_wide ? lanes : 0;
#pragma unroll 1
  for (int done = thread; done < pieces; done += grid.is_wide ? kBatch * lanes : lanes) {
    const auto piece = [&](int u) { return Piece(origin + done + u * step, 0, origin + pieces); };
    const auto exists = [&](int u) { return groups[u] != kNoRow && sources[u] != kNoRow; };
    typename Piece::template Elements<Type> values[kBatch], factors[kBatch], by_group[kBatch],
        by_source[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const auto load = [&, o = o](const job::Rows& rows, Id row) {
        return piece(u).template load<Type>(rows.data, rows.start(o, std::make_unsigned_t<Id>(row)),
                                            exists(u) && rows.data);
      };
      values[u] = load(terms.values, sources[u]);
      factors[u] = load(job.factors, groups[u]);
      if (kSloped)
        by_group[u] = load(slopes.by_group, groups[u]),
        by_source[u] = load(slopes.by_source, sources[u]);
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      F results[N];
#pragma unroll
      for (int e = 0; e < N; ++e) {
        F factor = job.form != Job::kTerms ? factors[u][e] : exists(u) ? weights[u] : F{0};
        if (kSloped && job.form == Job::kAdditive) factor = by_group[u][e] + by_source[u][e];
        results[e] = values[u][e] * factor;
        if (kSloped)
          results[e] =
              sloped<Type>(slopes, results[e], by_group[u][e], by_source[u][e], by_member[u]);
        dots[u] += results[e];
      }
      // Past the last member a thread repeats that one, and stores the same values again.
      if (job.form == Job::kTerms)
        piece(u).store(job.output, (o * job.members + members[u]) * terms.inner,
                       Piece::template round<Type>(results));
    }
  }
  if (job.form == Job::kTerms) return;

#pragma unroll
  for (int u = 1; u < kBatch; ++u) {
    if (grid.is_wide) dots[0] += dots[u];
  }
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (F& dot : dots) dot += __shfl_xor_sync(team_lanes(lanes), dot, distance);
  }
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    if (thread == 0 && (grid.is_wide ? u == 0 : first + u < job.members))
      static_cast<F*>(job.output)[members[u] * grid.slices.value() + slice] = dots[u];
  }
}

template <class Type, int N, class Id>
void launch_sddmm(const Job& job, const Queue& queue) {
  const int64_t pieces = job.terms.head_width() / N, slices = job.terms.heads * job.parts();
  int lanes = 1;
  while (lanes < lesser<int64_t>(kWarp, pieces)) lanes *= 2;
  const bool is_wide = pieces >= kBatch * kWarp;
  const int64_t teams = is_wide ? job.members : ceil_div(job.members, kBatch);
  launch(
      queue,
      job.terms.slopes.kind ? sddmm_kernel<Type, N, true, Id> : sddmm_kernel<Type, N, false, Id>,
      ceil_div(job.terms.outer * teams * slices * lanes, kThreads), job,
      Grid{Divider(lanes), Divider(slices), Divider(job.parts()), Divider(teams), pieces, is_wide});
}

}  // namespace

template <>
void run(const Job& job, const Queue& queue) {
  with_pieces(job.terms, job.factors, nullptr, job.form == Job::kTerms ? job.output : nullptr,
              [&](auto type, auto n) {
                using Type = decltype(type);
                if constexpr (std::is_floating_point_v<typename Type::F>) {
                  job.groups.rows.wide || job.terms.sources.rows.wide
                      ? launch_sddmm<Type, 1, int64_t>(job, queue)
                      : launch_sddmm<Type, decltype(n)::value, int32_t>(job, queue);
                }
              });
}

}  // namespace torchmask::cuda
