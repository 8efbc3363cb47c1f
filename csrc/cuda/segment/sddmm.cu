// SDDMM: a dot product for each member and head.
#include "../support/warp.cuh"
#include "sddmm_terms.h"
#include "terms.cuh"

namespace torchmask::cuda {
namespace {

using Job = job::Sddmm;

// One dot product: of one slice, which is a part of a head, of one member.
template <class Id>
struct alignas(16) Product {
  Id member, group, source, slice;
};

constexpr int kMostProducts = kThreads * tuning::kDotVectors;

// A block takes `products` dot products, and a team of adjacent lanes takes one at a time.
struct Grid {
  Divider slices, parts;
  int64_t head_pieces;
  int products, lane_bits;
};

constexpr int resident_blocks(Kind kind) {
  return (kind == Kind::kSloped ? tuning::kSlopedDotThreads : tuning::kDotThreads) / kThreads;
}

// The block first looks up all of its rows, one product to a thread. So the loads of the rows wait
// for no index, and no two lanes of a team repeat that work.
template <class Type, int N, Kind kKind, class Id>
__global__ __launch_bounds__(kThreads, resident_blocks(kKind)) void sddmm_kernel(
    const __grid_constant__ Job job, const __grid_constant__ Grid grid) {
  using F = typename Type::F;
  using Piece = Columns<N, 1>;
  constexpr bool kSloped = kKind != Kind::kSum, kIsAdditive = kKind == Kind::kLeakySum;
  constexpr int kBatch = kSloped ? tuning::kSlopedDotVectors : tuning::kDotVectors;
  const job::Terms& terms = job.terms;
  const job::Slopes& slopes = terms.slopes;
  __shared__ Product<Id> products[kMostProducts];
  __shared__ F results[kMostProducts];

  const int64_t first = int64_t{blockIdx.x} * grid.products;
  const int count = lesser<int64_t>(job.members * grid.slices.value() - first, grid.products);
  for (int i = threadIdx.x; i < grid.products; i += kThreads) {
    const auto [position, slice] = grid.slices.divide(first + lesser(i, count - 1));
    Id positions[] = {Id(position)}, members[] = {Id(position)}, groups[1], sources[1];
    look_up(job.order, members);
    find_ends(job.groups, positions, members, groups);
    find_ends(terms.sources, positions, members, sources);
    products[i] = {members[0], sources[0] == kNoRow ? Id{kNoRow} : groups[0], sources[0],
                   Id(slice)};
  }
  __syncthreads();

  constexpr int kPartPieces = Job::kPartWidth / N;
  const int lanes = 1 << grid.lane_bits, teams = kThreads >> grid.lane_bits;
  const int thread = threadIdx.x & (lanes - 1),
            pieces = lesser<int64_t>(grid.head_pieces, kPartPieces);
  const bool has_parts = grid.head_pieces > kPartPieces;
#pragma unroll 1
  for (int next = threadIdx.x >> grid.lane_bits; next < grid.products; next += kBatch * teams) {
    F dots[kBatch] = {};
#pragma unroll 1
    for (int done = thread; done < pieces; done += lanes) {
      typename Piece::template Elements<Type> values[kBatch], factors[kBatch];
      SlopeOperands<Type, Piece, kKind> operands[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        const Product<Id> product = products[next + u * teams];
        Id head = product.slice, column = done;
        if (has_parts) {
          const auto [quotient, part] = grid.parts.divide(int64_t{product.slice});
          head = quotient, column += part * kPartPieces;
        }
        const bool exists = product.group != kNoRow && column < grid.head_pieces;
        const Piece piece(head * grid.head_pieces + column, 0, INT64_MAX);
        const auto load = [&](const job::Rows& rows, Id row) {
          return piece.template load<Type>(rows.data, rows.start(0, std::make_unsigned_t<Id>(row)),
                                           exists && (kKind != Kind::kSloped || rows.data));
        };
        values[u] = load(terms.values, kIsAdditive ? 0 : product.source);
        factors[u] = load(job.factors, product.group);
        if constexpr (kSloped) {
          operands[u].load(terms, piece, 0, head, product.member,
                           exists ? product.group : Id{kNoRow}, product.source);
        }
      }
      const auto add = [&](const auto& add_product) {
#pragma unroll
        for (int u = 0; u < kBatch; ++u) {
#pragma unroll
          for (int e = 0; e < N; ++e) dots[u] = add_product(u, e);
        }
      };
      if constexpr (kSloped) {
        with_slope_kind<kKind>(slopes, [&](auto kind) {
          add([&](int u, int e) {
            const F factor =
                kIsAdditive || job.form == Job::kAdditive ? operands[u].sum(e) : factors[u][e];
            return dots[u] + operands[u].template times<decltype(kind)::value>(
                                 slopes, e, values[u][e] * factor);
          });
        });
      } else {
        add([&](int u, int e) { return fma(values[u][e], factors[u][e], dots[u]); });
      }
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
    static_cast<F*>(job.output)[product.member * grid.slices.value() + product.slice] = results[i];
  }
}

template <class Type, int N, class Id>
void launch_sddmm(const Job& job, const Queue& queue) {
  const int64_t pieces = job.terms.head_width() / N, slices = job.terms.heads * job.parts();
  int lane_bits = 0;
  while (1 << lane_bits < lesser<int64_t>(kWarp, pieces)) ++lane_bits;
  // Each team gets whole batches: fewer of them if the heads are wide, or the products are few.
  int products = kMostProducts;
  while (products > kMostProducts >> lane_bits &&
         (products * pieces > tuning::kDotPiecesPerBlock ||
          job.members * slices < int64_t{products} * tuning::kLeastDotBlocks))
    products /= 2;
  auto kernel = job.terms.slopes.kind ? sddmm_kernel<Type, N, Kind::kSloped, Id>
                                      : sddmm_kernel<Type, N, Kind::kSum, Id>;
  if constexpr (N == kPerVector<BitsOf<Type>>) {
    if (job.form == Job::kAdditive) kernel = sddmm_kernel<Type, N, Kind::kLeakySum, Id>;
  }
  launch(queue, kernel, ceil_div(job.members * slices, products), job,
         Grid{Divider(slices), Divider(job.parts()), pieces, products, lane_bits});
}

}  // namespace

template <>
void run(const Job& job, const Queue& queue) {
  if (job.form == Job::kTerms) return write_terms(job, queue);
  with_real_pieces(job.terms, job.factors, nullptr, job.has_wide_lists(),
                   [&](auto type, auto n, auto id) {
                     launch_sddmm<decltype(type), decltype(n)::value, decltype(id)>(job, queue);
                   });
}

}  // namespace torchmask::cuda
