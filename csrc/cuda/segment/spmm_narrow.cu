// SpMM of narrow rows, for groups whose offsets are known. A warp holds several
// teams of lanes, a row each, and takes the groups that start in one block of the sorted list. Each
// team reduces a short group by itself. All teams share a long one, so that their reads coalesce.
#include "spmm_narrow.h"

#include "partial_result.cuh"

namespace torchmask::cuda {
namespace {

using Job = job::Spmm;

template <class Type, class Own, Kind kKind>
class NarrowReducer : PartialResult<Type, Own, kKind> {
  using Base = PartialResult<Type, Own, kKind>;
  using Base::job_;
  using typename Base::Elements;
  static constexpr int kBatch =
      Own::kCount == 1 ? tuning::kNarrowReduceElements : tuning::kReduceVectors;

 public:
  __device__ NarrowReducer(const Job& job, int64_t o, int teams, int team_lanes, const Own& columns)
      : Base(job, o, columns), teams_(teams), team_lanes_(team_lanes), team_(lane() / team_lanes) {}

  // The groups that start in [begin, begin + span). The whole warp must call this.
  __device__ void reduce_groups_in(int64_t begin, int span) {
    const Segments& segments = job_.segments;
    const int end = lesser(begin + span, segments.members);
    int64_t group = 0;
    if (begin > 0) {
      const int before = entry<int>(segments.keys, begin - 1);
      group = before == kNoRow ? kNoRow : before + 1;
    }
    const auto offset = [&](int64_t g) {
      return entry<int>(segments.offsets, lesser(g, segments.rows));
    };
    while (group != kNoRow) {
      const int first = offset(group + team_), last = offset(group + team_ + 1);
      const int length = first < end ? last - first : 0;
      const bool is_long = length > tuning::kShortGroup;
      if (length > 0 && !is_long) {
        take_members({first, 0, length, length}, 0, 1);
        this->write(group + team_, length);
        this->reset();
      }
      unsigned left = __ballot_sync(kAllLanes, is_long && lane() == team_ * team_lanes_);
      for (; left; left &= left - 1) {
        const int owner = __ffs(left) - 1;
        reduce_together(
            {group + from_lane(team_, owner), from_lane(first, owner), from_lane(last, owner)});
      }
      // Going by the next member's key steps over any number of empty groups.
      const int next = from_lane(last, kWarp - 1);
      group = next < end ? entry(segments.keys, next) : kNoRow;
    }
  }

  // One group or block. The whole warp must call this.
  __device__ void reduce_together(Segment segment) {
    if (segment.row == kNoRow) return;
    const int64_t length = segment.length();
    take_members(segment.climb(job_.levels > 0, job_.segments.block_span, job_.fan_out_bits), team_,
                 teams_);
    this->take_partials(segment, job_.fan_out_bits, team_, teams_);
    for (int distance = team_lanes_; distance < kWarp; distance *= 2)
      this->take_from_lane(distance);
    if (team_ == 0) this->write(segment.row, length);
    this->reset();
  }

 private:
  // Takes in every `step`-th member, from the `first`.
  __device__ void take_members(const HeadAndTail& ends, int first, int step) {
    const job::Terms& terms = job_.terms;
#pragma unroll 1
    for (; first < ends.count; first += kBatch * step) {
      int sources[kBatch];
      float weights[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u)
        sources[u] = ends.at<int>(lesser(first + u * step, ends.count - 1));
      look_up(job_.segments.order, sources);
      read_weights(terms.weights, sources, 0, weights);
      look_up(terms.sources.rows, sources);

      Elements values[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        values[u] = this->load(terms.values, sources[u],
                               first + u * step < ends.count && sources[u] != kNoRow);
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (sources[u] == kNoRow) weights[u] = 1;  // It may be NaN.
        if (first + u * step < ends.count)
          this->fold([&](int e) { return values[u][e] * weights[u]; });
      }
    }
  }

  const int teams_, team_lanes_, team_;
};

// The eight columns that a thread has of a 16-bit row need more registers.
constexpr int resident_blocks(int columns) {
  return (columns <= 4 ? tuning::kReduceThreads : tuning::kScalarReduceThreads) / kThreads;
}

template <class Type, int N, int kOwnPieces, Kind kKind>
__global__ __launch_bounds__(kThreads, resident_blocks(N* kOwnPieces)) void spmm_narrow_kernel(
    const __grid_constant__ Job job, const Divider blocks, int span) {
  const auto [o, block] = blocks.divide(grid_warp());
  if (o >= job.terms.outer) return;
  using Own = Columns<N, kOwnPieces>;
  const int teams = (1 << job.fan_out_bits) / kFanOut, team_lanes = kWarp / teams;
  NarrowReducer<Type, Own, kKind> reducer(
      job, o, teams, team_lanes, Own(lane() % team_lanes, team_lanes, job.terms.inner / N));
  if (job.segments.block_span) {
    reducer.reduce_together(job.segments.block(block));
  } else {
    reducer.reduce_groups_in(block * span, span);
  }
}

template <class Type, int N, int kOwnPieces>
void launch_narrow(const Job& job, const Queue& queue) {
  const Segments& segments = job.segments;
  // A warp takes as many members as a block has, or fewer if that would not fill the GPU.
  // This does not change the order of any sum.
  const int64_t resident_warps = multiprocessors() * tuning::kReduceThreads / kWarp;
  const int span = lesser<int64_t>(1 << job.fan_out_bits,
                                   kWarp + job.terms.outer * segments.members / resident_warps);
  const int64_t blocks = segments.block_span ? segments.rows : ceil_div(segments.members, span);
  launch(queue,
         is_sum(job.reduction) ? spmm_narrow_kernel<Type, N, kOwnPieces, Kind::kSum>
                               : spmm_narrow_kernel<Type, N, kOwnPieces, Kind::kExtreme>,
         ceil_div(job.terms.outer * blocks, kWarps), job, Divider(blocks), span);
}

}  // namespace

void spmm_narrow(const Job& job, const Queue& queue) {
  with_pieces(job.terms, {job.base}, job.output, [&](auto type, auto n) {
    using Type = decltype(type);
    constexpr int N = decltype(n)::value;
    if constexpr (std::is_same_v<typename Type::F, float>) {
      job.terms.inner == 1 ? launch_narrow<Type, 1, 1>(job, queue)
                           : launch_narrow<Type, N, kPieces<Type, N>>(job, queue);
    }
  });
}

}  // namespace torchmask::cuda
