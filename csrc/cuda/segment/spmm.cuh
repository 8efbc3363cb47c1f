// SpMM, as a segmented reduction. A team of threads takes the groups that start in one block of the
// sorted list, and each thread some of their columns. So all teams stream about as many rows,
// however the sizes of the groups vary.
#pragma once

#include "partial_result.cuh"

namespace torchmask::cuda {

// One thread's columns of one group after another. Id is the type of the job's lists.
// Without kHasHeads the job must have one head and no slopes, which spares registers.
template <class Type, int N, Kind kKind, class Id, bool kHasHeads>
class Reducer : public PartialResult<Type, Columns<N, kPieces<Type, N>>, kKind> {
  using Own = Columns<N, kPieces<Type, N>>;
  using Base = PartialResult<Type, Own, kKind>;
  using Base::job_, Base::columns_, Base::o_, Base::load, Base::fold, Base::write, Base::reset;
  using typename Base::Elements, typename Base::F;
  static constexpr bool kSloped = kKind >= Kind::kSloped, kHoldsRowOfGroup = kKind > Kind::kSloped;
  static constexpr bool kHasWeights = kKind != Kind::kTieCount && kKind != Kind::kTiedSum;
  // Members in flight. Each piece of each of their rows takes at least a register.
  static constexpr int kBatch =
      (N > 1 && !kSloped ? tuning::kReduceVectors : tuning::kScalarReduceVectors) * 16 /
      sizeof(Elements) / (kSloped ? 2 : 1);

 public:
  __device__ Reducer(const job::Spmm& job, int64_t o, int64_t head, const Own& columns,
                     int64_t first)
      : Base(job, o, columns), head_(head), group_(entry<Id>(job.segments.keys, first)) {
    open_group();
    if (kKind == Kind::kLeakySum) only_values_ = load(job.terms.values, 0, true);
  }

  // Writes each group but the last, which stays open.
  __device__ void take_members(const HeadAndTail& ends) {
    const job::Terms& terms = job_.terms;
#pragma unroll 1
    for (int first = 0; first < ends.count; first += kBatch) {
      Id positions[kBatch], members[kBatch], groups[kBatch], sources[kBatch];
      F weights[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        members[u] = positions[u] = ends.at<Id>(lesser(first + u, ends.count - 1));
        groups[u] = entry(job_.segments.keys, positions[u]);
      }
      look_up(job_.segments.order, members);
      read_weights(kHasWeights ? terms.weights : job::Weights{}, members, kHasHeads ? head_ : 0,
                   weights);
      find_ends({terms.sources.rows, kHasHeads && terms.sources.are_sorted}, positions, members,
                sources);

      Elements values[kBatch];
      SlopeOperands<Type, Own, kKind> operands[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const bool reads = first + u < ends.count && groups[u] != kNoRow && sources[u] != kNoRow;
        values[u] = kKind == Kind::kLeakySum
                        ? only_values_
                        : load(terms.values, sources[u], reads && (!kSloped || terms.values.data));
        if constexpr (kSloped)
          operands[u].load(terms, columns_, o_, head_, members[u], groups[u], sources[u]);
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (first + u >= ends.count) break;
        if (groups[u] != group_) {
          write(group_, first + u - opened_at_);
          reset();
          group_ = groups[u], opened_at_ = first + u;
          open_group();
        }
        if (kKind == Kind::kLeakySum && sources[u] == kNoRow) continue;
        if (kHoldsRowOfGroup) operands[u].use_row_of_group(row_of_group_);
        if (sources[u] == kNoRow) weights[u] = 1;  // It may be NaN.
        const auto term = [&](int e) { return times(values[u][e], weights[u]); };
        if constexpr (kSloped) {
          const bool counts = kKind == Kind::kSloped ? terms.counts_ties : kKind == Kind::kTieCount;
          with_slope_kind<kKind>(terms.slopes, [&](auto kind) {
            fold([&](int e) {
              return operands[u].template times<decltype(kind)::value>(terms.slopes, e,
                                                                       counts ? F{1} : term(e));
            });
          });
        } else {
          fold(term);
        }
      }
    }
  }

  // Writes the open group, which ends `length` members after the first that this thread took.
  __device__ void finish(int64_t block, int64_t length) {
    write(job_.segments.block_span ? block : group_, length - opened_at_);
  }

 private:
  __device__ void open_group() {
    if (kHoldsRowOfGroup) row_of_group_ = load(job_.terms.slopes.left, group_, group_ != kNoRow);
  }

  // Rows that stay in registers: the slopes' row of the open group, and under kLeakySum the one row
  // of values that all members share.
  Elements row_of_group_, only_values_;
  const int64_t head_;
  Id group_;
  int opened_at_ = 0;
};

// The members of the groups that start in a block. The last may reach far beyond it.
__device__ inline Segment groups_from(const Segments& segments, int64_t block) {
  const int64_t begin = block * kFanOut, end = lesser(begin + kFanOut, segments.members);
  const int64_t before = begin > 0 ? segments.keys[begin - 1] : -2, last = segments.keys[end - 1];
  if (last == before) return {kNoRow, end, end};
  return {0, begin > 0 ? segments.end_of_run(begin - 1, before) : 0,
          last == kNoRow ? end : segments.end_of_run(end - 1, last)};
}

// Slopes, and rows that are not made of vectors, need more registers.
constexpr int resident_blocks(int n, Kind kind) {
  const int threads = n == 1 || kind == Kind::kSloped ? tuning::kScalarReduceThreads
                      : kind == Kind::kTiedSum        ? tuning::kTiedSumThreads
                                                      : tuning::kReduceThreads;
  return threads / kThreads;
}

template <class Type, int N, Kind kKind, class Id, bool kHasHeads>
__global__ __launch_bounds__(kThreads, resident_blocks(N, kKind)) void spmm_kernel(
    const __grid_constant__ job::Spmm job, const Divider threads, const Divider heads,
    const Divider teams, int64_t pieces) {
  // A thread keeps to one head, of this many pieces, and so needs one weight a member.
  const auto [rest, thread] = threads.divide(grid_thread());
  const auto [team, head] = kHasHeads ? heads.divide(rest) : Divider::Result<int64_t>{rest, 0};
  const auto [o, block] = teams.divide(team);
  if (o >= job.terms.outer) return;
  Segments segments = job.segments;
  segments.keys.wide = sizeof(Id) == 8;  // It is so already, but now the compiler knows.
  __builtin_assume(segments.keys.data != nullptr);

  const bool is_block = segments.block_span;
  Segment segment = is_block ? segments.block(block) : groups_from(segments, block);
  if (segment.row == kNoRow) return;

  const int64_t length = segment.length();
  Reducer<Type, N, kKind, Id, kHasHeads> reducer(
      job, o, head, {head * pieces + thread, threads.value(), (head + 1) * pieces}, segment.begin);
  reducer.take_members(segment.climb(job.levels > 0, is_block));
  reducer.take_partials(segment);
  reducer.finish(block, length);
}

template <class Type, int N, Kind kKind, class Id, bool kHasHeads>
void launch_spmm(const job::Spmm& job, const Queue& queue) {
  const Segments& segments = job.segments;
  const int64_t pieces = job.terms.head_width() / N, threads = ceil_div(pieces, kPieces<Type, N>);
  const int64_t teams = segments.block_span ? segments.rows : ceil_div(segments.members, kFanOut);
  launch(queue, spmm_kernel<Type, N, kKind, Id, kHasHeads>,
         ceil_div(job.terms.outer * teams * job.terms.heads * threads, kThreads), job,
         Divider(threads), Divider(job.terms.heads), Divider(teams), pieces);
}

// For a job with slopes. Its kernels have a file of their own, so that the two compile side by
// side.
void spmm_sloped(const job::Spmm& job, const Queue& queue);

}  // namespace torchmask::cuda
