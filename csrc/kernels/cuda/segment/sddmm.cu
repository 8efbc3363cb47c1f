// SDDMM: a dot product for each member and head.
#include "../support/warp.cuh"
#include "terms.cuh"

namespace torchmask::cuda {
namespace {

using Job = job::Sddmm;

// The dot product of one head of one member.
template <class Id>
struct alignas(16) Product {
  Id member, group, source, head;
};

constexpr int kMostProducts = kThreads * tuning::kDotVectors;

// A block takes `products` dot products, and a team of adjacent lanes takes one at a time.
struct Grid {
  Divider heads;
  int64_t head_pieces;
  int products, lane_bits;
};

template <class Message>
constexpr int kResidentBlocks =
    (kIsAny<Message> ? tuning::kAnyDotThreads : tuning::kDotThreads) / kThreads;

// The block first looks up all of its rows, one product to a thread. So the loads of the rows wait
// for no index, and no two lanes of a team repeat that work.
template <class Type, int N, class Message, class Id>
__global__ __launch_bounds__(kThreads, kResidentBlocks<Message>) void sddmm_kernel(
    const __grid_constant__ Job job, const __grid_constant__ Grid grid) {
  using F = typename Type::F;
  using Piece = Columns<N, 1>;
  // GATv2 has no factors, and one row of values for all members.
  constexpr bool kIsGatV2 = std::is_same_v<Message, message::LeakyAdd>;
  constexpr int kBatch = kIsWeighted<Message> ? tuning::kDotVectors : tuning::kMessageDotVectors;
  const job::Terms& terms = job.terms;
  __shared__ Product<Id> products[kMostProducts];
  __shared__ F results[kMostProducts];

  const int64_t first = int64_t{blockIdx.x} * grid.products;
  const int count = lesser<int64_t>(job.members * grid.heads.value() - first, grid.products);
  for (int i = threadIdx.x; i < grid.products; i += kThreads) {
    const auto [position, head] = grid.heads.divide(first + lesser(i, count - 1));
    Id positions[] = {Id(position)}, members[] = {Id(position)}, groups[1], sources[1];
    look_up(job.order, members);
    find_ends(job.groups, positions, members, groups);
    find_ends(terms.sources, positions, members, sources);
    products[i] = {members[0], sources[0] == kNoRow ? Id{kNoRow} : groups[0], sources[0], Id(head)};
  }
  __syncthreads();

  const int lanes = 1 << grid.lane_bits, teams = kThreads >> grid.lane_bits;
  const int thread = threadIdx.x & (lanes - 1);
  const Id pieces = grid.head_pieces;
#pragma unroll 1
  for (int next = threadIdx.x >> grid.lane_bits; next < grid.products; next += kBatch * teams) {
    F dots[kBatch] = {};
#pragma unroll 1
    for (Id column = thread; column < pieces; column += lanes) {
      typename Piece::template Elements<Type> values[kBatch], factors[kBatch];
      OtherOperands<Type, Piece, Message> others[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const Product<Id> product = products[next + u * teams];
        const Piece piece(int64_t{product.head} * pieces + column, 0, INT64_MAX);
        const auto load = [&](const job::Rows& rows, Id row) {
          return piece.template load<Type>(
              rows.data, rows.start(0, std::make_unsigned_t<Id>(row)),
              product.group != kNoRow && (!kIsAny<Message> || rows.data));
        };
        values[u] = load(terms.values, kIsGatV2 ? 0 : product.source);
        factors[u] = load(job.factors, product.group);
        others[u].load(terms, piece, 0, product.head, product.member, product.group,
                       product.source);
      }
      const bool has_factors = kIsAny<Message> ? job.factors.data != nullptr : !kIsGatV2;
      with_message<Message>(terms.message, [&](auto actual) {
#pragma unroll
        for (int u = 0; u < kBatch; ++u) {
#pragma unroll
          for (int e = 0; e < N; ++e) {
            const F factor = has_factors ? factors[u][e] : F{1};
            dots[u] = kIsWeighted<Message> ? fma(values[u][e], factor, dots[u])
                                           : dots[u] + others[u].term(actual, terms.message, e,
                                                                      values[u][e] * factor);
          }
        }
      });
    }
    for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (F& dot : dots) dot += __shfl_xor_sync(kAllLanes, dot, distance);
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (thread == 0) results[next + u * teams] = dots[u];
    }
  }
  __syncthreads();

  for (int i = threadIdx.x; i < count; i += kThreads) {
    const Product<Id> product = products[i];
    static_cast<F*>(job.output)[product.member * grid.heads.value() + product.head] = results[i];
  }
}

template <class Type, int N, class Id>
void launch_sddmm(const Job& job, const Queue& queue) {
  const int64_t pieces = job.terms.head_width() / N, total = job.members * job.terms.heads;
  int lane_bits = 0;
  while (1 << lane_bits < lesser<int64_t>(kWarp, pieces)) ++lane_bits;
  // Each team gets whole batches: fewer of them if the heads are wide, or the products are few.
  int products = kMostProducts;
  while (products > kMostProducts >> lane_bits &&
         (products * pieces > tuning::kDotPiecesPerBlock ||
          total < int64_t{products} * tuning::kLeastDotBlocks))
    products /= 2;
  auto kernel = job.terms.message.kind == message::kWeighted
                    ? sddmm_kernel<Type, N, message::Weighted, Id>
                    : sddmm_kernel<Type, N, AnyMessage, Id>;
  if constexpr (N == kPerVector<BitsOf<Type>>) {
    if (job.terms.message.kind == message::kLeakyAdd)
      kernel = sddmm_kernel<Type, N, message::LeakyAdd, Id>;
  }
  launch(queue, kernel, ceil_div(total, products), job,
         Grid{Divider(job.terms.heads), pieces, products, lane_bits});
}

}  // namespace

template <>
void run(const Job& job, const Queue& queue) {
  with_real_pieces(job.terms, job.factors, nullptr, job.has_wide_lists(),
                   [&](auto type, auto n, auto id) {
                     launch_sddmm<decltype(type), decltype(n)::value, decltype(id)>(job, queue);
                   });
}

}  // namespace torchmask::cuda
