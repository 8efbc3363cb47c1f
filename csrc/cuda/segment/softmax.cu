// The elementwise steps of a softmax over groups. SpMM takes its maxima and its sums.
#include "../support/floats.cuh"

namespace torchmask::cuda {
namespace {

constexpr int kBatch = tuning::kTermVectors;

template <class Type, int N, class Id>
__global__ __launch_bounds__(kThreads) void softmax_step_kernel(const job::SoftmaxStep job,
                                                                const Divider row_pieces) {
  using Piece = Vec<BitsOf<Type>, N>;
  const auto load = [](const void* data, int64_t piece) {
    return Piece::load_aligned(static_cast<const BitsOf<Type>*>(data) + piece * N);
  };
  const int64_t pieces = job.members * row_pieces.value();
  Piece own[kBatch], of_group[kBatch];
  Id groups[kBatch];
  int64_t columns[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    const int64_t piece = lesser(vector_start<kBatch, 1>(u), pieces - 1);
    const auto [member, column] = row_pieces.divide(piece);
    groups[u] = static_cast<const Id*>(job.groups.data)[member], columns[u] = column;
    if (vector_start<kBatch, 1>(u) < pieces) own[u] = load(job.input, piece);
  }
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    if (groups[u] != kNoRow)
      of_group[u] = load(job.by_group, groups[u] * row_pieces.value() + columns[u]);
  }
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    const int64_t piece = vector_start<kBatch, 1>(u);
    if (piece >= pieces) return;
    typename Type::F results[N];
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const auto x = Type::widen(own[u].get(e)), y = Type::widen(of_group[u].get(e));
      results[e] = groups[u] == kNoRow ? 0 : job.divides ? x / y : exp(x - y);
    }
    narrow<Type>(results).store_aligned(static_cast<BitsOf<Type>*>(job.output) + piece * N);
  }
}

template <class Type, int N>
void launch_step(const job::SoftmaxStep& job, const Queue& queue) {
  launch(queue,
         job.groups.wide ? softmax_step_kernel<Type, N, int64_t>
                         : softmax_step_kernel<Type, N, int32_t>,
         ceil_div(job.members * job.inner / N, kThreads * kBatch), job, Divider(job.inner / N));
}

}  // namespace

template <>
void run(const job::SoftmaxStep& job, const Queue& queue) {
  if (job.type == Number::kDouble) return launch_step<Double, 1>(job, queue);
  job.inner % 4 == 0 && Operand<char>(job.input).is_aligned() ? launch_step<Float, 4>(job, queue)
                                                              : launch_step<Float, 1>(job, queue);
}

}  // namespace torchmask::cuda
