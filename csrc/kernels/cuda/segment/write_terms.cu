// Writes each member's term: the gradient of a reduction that has no index, or a step of a softmax.
#include "terms.cuh"

namespace torchmask::cuda {
namespace {

using Job = job::WriteTerms;

constexpr int kBatch = tuning::kTermVectors;

// A thread takes the same piece of kBatch members.
template <class Type, int N, class Message, class Id>
__global__ __launch_bounds__(kThreads) void write_terms_kernel(const __grid_constant__ Job job,
                                                               const Divider row_pieces,
                                                               const Divider head_pieces,
                                                               const Divider batches) {
  using F = typename Type::F;
  using Piece = Columns<N, 1>;
  const job::Terms& terms = job.terms;
  const auto [place, column] = row_pieces.divide(grid_thread());
  const auto [o, batch] = batches.divide(place);
  if (o >= terms.outer) return;
  const int64_t head = terms.heads > 1 ? head_pieces.divide(column).quotient : 0;
  const Piece piece(column, 0, INT64_MAX);

  // Past the last member a thread repeats that one, and stores the same values again.
  Id positions[kBatch], members[kBatch], groups[kBatch], sources[kBatch];
  F weights[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u)
    members[u] = positions[u] = lesser(batch * kBatch + u, job.members - 1);
  look_up(job.order, members);
  find_ends(job.groups, positions, members, groups);
  find_ends(terms.sources, positions, members, sources);
  read_weights(terms.weights, members, head, weights);

  const auto exists = [&](int u) { return groups[u] != kNoRow && sources[u] != kNoRow; };
  typename Piece::template Elements<Type> values[kBatch];
  OtherOperands<Type, Piece, Message> others[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    values[u] = piece.template load<Type>(
        terms.values.data, terms.values.start(o, std::make_unsigned_t<Id>(sources[u])),
        exists(u) && terms.values.data);
    others[u].load(terms, piece, o, head, members[u], groups[u], sources[u]);
  }
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    F results[N];
    with_message<Message>(terms.message, [&](auto actual) {
#pragma unroll
      for (int e = 0; e < N; ++e)
        results[e] =
            exists(u) ? others[u].term(actual, terms.message, e, values[u][e] * weights[u]) : 0;
    });
    piece.store(job.output, (o * job.members + members[u]) * terms.inner,
                Piece::template round<Type>(results));
  }
}

template <class Type, int N, class Id>
void launch_terms(const Job& job, const Queue& queue) {
  const int64_t pieces = job.terms.inner / N, batches = ceil_div(job.members, kBatch);
  launch(queue,
         job.terms.message.kind == message::kWeighted
             ? write_terms_kernel<Type, N, message::Weighted, Id>
             : write_terms_kernel<Type, N, AnyMessage, Id>,
         ceil_div(job.terms.outer * batches * pieces, kThreads), job, Divider(pieces),
         Divider(pieces / job.terms.heads), Divider(batches));
}

}  // namespace

template <>
void run(const Job& job, const Queue& queue) {
  with_real_pieces(job.terms, {}, job.output, job.has_wide_lists(),
                   [&](auto type, auto n, auto id) {
                     launch_terms<decltype(type), decltype(n)::value, decltype(id)>(job, queue);
                   });
}

}  // namespace torchmask::cuda
