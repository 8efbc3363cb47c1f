// SpMM, as a segmented reduction. A team of threads takes the groups that start in one block of the
// sorted list, and each thread some of their columns. So all teams stream about as many rows,
// however the sizes of the groups vary.
#pragma once

#include "partial_result.cuh"

namespace torchmask::cuda {

// What an SpMM kernel is compiled for. N is that of Columns, and Id is the type of the job's lists.
// Without kHasHeads the job must have one head and the message Weighted, which spares registers.
template <class TypeArg, int kN, class IdArg, class MessageArg, class ReducerArg = Sum,
          bool kHeads = true>
struct SpmmForm {
  using Type = TypeArg;
  using Id = IdArg;
  using Message = MessageArg;
  using Reducer = ReducerArg;
  using Own = Columns<kN, kPieces<Type, kN>>;
  static constexpr int N = kN;
  static constexpr bool kHasHeads = kHeads;

  // TieMask, TieCount and LeakySlope have kernels of their own, which keep `left` in registers for
  // a whole group. The first two take no weights, and the last has one row of values for all.
  static constexpr bool kHoldsRowOfGroup = !kIsAny<Message> && !kIsWeighted<Message>;
  static constexpr bool kHasOneRowOfValues = std::is_same_v<Message, message::LeakySlope>;
  static constexpr bool kHasWeights = !kHoldsRowOfGroup || kHasOneRowOfValues;

  // More operands, and rows that are not made of vectors, need more registers.
  static constexpr int kResidentThreads = N == 1 || kIsAny<Message> ? tuning::kScalarReduceThreads
                                          : std::is_same_v<Message, message::TieMask>
                                              ? tuning::kTieMaskThreads
                                              : tuning::kReduceThreads;
};

// One thread's columns of one group after another.
template <class Form, class Base = PartialResult<typename Form::Type, typename Form::Own,
                                                 typename Form::Reducer>>
class GroupWalker : public Base {
  using Id = typename Form::Id;
  using Message = typename Form::Message;
  using Base::job_, Base::columns_, Base::o_, Base::load, Base::fold, Base::write, Base::reset;
  using typename Base::Elements, typename Base::F;
  // The members in flight. Each piece of each of their rows takes at least a register.
  static constexpr int kBatch =
      (Form::N > 1 && kIsWeighted<Message> ? tuning::kReduceVectors
                                           : tuning::kScalarReduceVectors) *
      16 / sizeof(Elements) / (kIsWeighted<Message> ? 1 : 2);

 public:
  __device__ GroupWalker(const job::Spmm& job, int64_t o, int64_t head,
                         const typename Form::Own& columns, int64_t first)
      : Base(job, o, columns), head_(head), group_(entry<Id>(job.segments.keys, first)) {
    open_group();
    if (Form::kHasOneRowOfValues) only_values_ = load(job.terms.values, 0, true);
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
      read_weights(Form::kHasWeights ? terms.weights : job::Weights{}, members,
                   Form::kHasHeads ? head_ : 0, weights);
      find_ends({terms.sources.rows, Form::kHasHeads && terms.sources.are_sorted}, positions,
                members, sources);
      Elements values[kBatch];
      OtherOperands<typename Form::Type, typename Form::Own, Message> others[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const bool reads = first + u < ends.count && groups[u] != kNoRow && sources[u] != kNoRow;
        const bool has_values = kIsAny<Message> ? terms.values.data != nullptr
                                                : !std::is_same_v<Message, message::TieCount>;
        values[u] = Form::kHasOneRowOfValues ? only_values_
                                             : load(terms.values, sources[u], reads && has_values);
        others[u].load(terms, columns_, o_, head_, members[u], groups[u], sources[u]);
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
        if (Form::kHasOneRowOfValues && sources[u] == kNoRow) continue;
        if (Form::kHoldsRowOfGroup) others[u].left = row_of_group_;
        if (sources[u] == kNoRow) weights[u] = 1;  // It may be NaN.
        with_message<Message>(terms.message, [&](auto actual) {
          fold([&](int e) {
            return others[u].term(actual, terms.message, e, times(values[u][e], weights[u]));
          });
        });
      }
    }
  }

  // Writes the open group, which ends `length` members after the first that this thread took.
  __device__ void finish(int64_t block, int64_t length) {
    write(job_.segments.block_span ? block : group_, length - opened_at_);
  }

 private:
  __device__ void open_group() {
    if (Form::kHoldsRowOfGroup)
      row_of_group_ = load(job_.terms.message.left, group_, group_ != kNoRow);
  }

  Elements row_of_group_, only_values_;  // These stay in registers, where the Form says so.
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

template <class Form>
__global__ __launch_bounds__(kThreads, Form::kResidentThreads / kThreads) void spmm_kernel(
    const __grid_constant__ job::Spmm job, const Divider threads, const Divider heads,
    const Divider teams, int64_t pieces) {
  // A thread keeps to one head, of this many pieces, and so needs one weight a member.
  const auto [rest, thread] = threads.divide(grid_thread());
  const auto [team, head] =
      Form::kHasHeads ? heads.divide(rest) : Divider::Result<int64_t>{rest, 0};
  const auto [o, block] = teams.divide(team);
  if (o >= job.terms.outer) return;
  Segments segments = job.segments;
  segments.keys.wide =
      sizeof(typename Form::Id) == 8;  // It is so already, but now the compiler knows.
  __builtin_assume(segments.keys.data != nullptr);

  const bool is_block = segments.block_span;
  Segment segment = is_block ? segments.block(block) : groups_from(segments, block);
  if (segment.row == kNoRow) return;

  const int64_t length = segment.length();
  GroupWalker<Form> walker(
      job, o, head, {head * pieces + thread, threads.value(), (head + 1) * pieces}, segment.begin);
  walker.take_members(segment.climb(job.levels > 0, is_block));
  walker.take_partials(segment);
  walker.finish(block, length);
}

template <class Form>
void launch_spmm(const job::Spmm& job, const Queue& queue) {
  const Segments& segments = job.segments;
  const int64_t pieces = job.terms.head_width() / Form::N,
                threads = ceil_div(pieces, Form::Own::kCount / Form::N);
  const int64_t teams = segments.block_span ? segments.rows : ceil_div(segments.members, kFanOut);
  launch(queue, spmm_kernel<Form>,
         ceil_div(job.terms.outer * teams * job.terms.heads * threads, kThreads), job,
         Divider(threads), Divider(job.terms.heads), Divider(teams), pieces);
}

// For any message but Weighted. Those kernels have a file of their own, to compile side by side.
void spmm_of_message(const job::Spmm& job, const Queue& queue);

}  // namespace torchmask::cuda
