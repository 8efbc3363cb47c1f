// Writes by index that reduce no segments: atomic additions, and copies.
#include "../support/floats.cuh"

namespace torchmask::cuda {
namespace {

constexpr int kBatch = tuning::kScatterElements;

// Which element of which row of [outer, count, inner] a thread's u-th is.
struct Place {
  __device__ Place(int u, const Divider& inner, const Divider& count) {
    const auto within = inner.divide(vector_start<kBatch, 1>(u));
    const auto across = count.divide(within.quotient);
    o = across.quotient, j = across.remainder, column = within.remainder;
  }

  int64_t o, j, column;
};

template <class Type, class Index>
__global__ __launch_bounds__(kThreads) void add_rows_kernel(const
                                                            __grid_constant__ job::AddRows job,
                                                            const Divider inner,
                                                            const Divider count) {
  using F = typename Type::F;
  // atomicAdd takes integers as unsigned ones.
  using Sum = std::conditional_t<
      std::is_floating_point_v<F>, F,
      std::conditional_t<sizeof(BitsOf<Type>) == 4, unsigned, unsigned long long>>;
  const Indices& indices = job.indices;
  Index index[kBatch];
  Vec<BitsOf<Type>, 1> terms[kBatch];
  int64_t starts[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    const Place at(u, inner, count);
    starts[u] = kNoRow;
    if (at.o >= job.outer) continue;
    index[u] = static_cast<const Index*>(indices.data)[at.j];
    terms[u] =
        Vec<BitsOf<Type>, 1>::load_aligned(static_cast<const BitsOf<Type>*>(job.values.data) +
                                           job.values.start(at.o, at.j) + at.column);
    starts[u] = (at.o * indices.rows + (indices.aligned ? indices.origin(at.j) : 0)) * job.inner +
                at.column;
  }
  const int64_t step = (indices.aligned ? indices.step.value() : 1) * job.inner;
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    const int64_t position = starts[u] == kNoRow ? kNoRow : indices.resolve(index[u]);
    if (position == kNoRow) continue;
    atomicAdd(static_cast<Sum*>(job.output) + starts[u] + position * step,
              static_cast<Sum>(Type::widen(terms[u].get(0))));
  }
}

template <class T>
__global__ __launch_bounds__(kThreads) void copy_last_kernel(const
                                                             __grid_constant__ job::CopyLast job,
                                                             const Divider inner,
                                                             const Divider count) {
  const Segments& segments = job.segments;
  Vec<T, 1> values[kBatch];
  int64_t targets[kBatch];
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    const Place at(u, inner, count);
    const int64_t row = at.o < job.outer ? job.row_ending_at(at.j) : kNoRow;
    targets[u] = row == kNoRow ? row : (at.o * segments.rows + row) * job.inner + at.column;
    if (row == kNoRow) continue;
    const int64_t source = (at.o * segments.members + segments.order[at.j]) * job.inner + at.column;
    values[u] = Vec<T, 1>::load_aligned(static_cast<const T*>(job.input.data) +
                                        job.input.layout.run(source).offset);
  }
#pragma unroll
  for (int u = 0; u < kBatch; ++u) {
    if (targets[u] != kNoRow) values[u].store_aligned(static_cast<T*>(job.output) + targets[u]);
  }
}

}  // namespace

template <>
void run(const job::AddRows& job, const Queue& queue) {
  with_number(job.type, [&](auto type) {
    using Type = decltype(type);
    launch(queue,
           job.indices.type == IndexType::kInt32 ? add_rows_kernel<Type, int32_t>
                                                 : add_rows_kernel<Type, int64_t>,
           ceil_div(job.outer * job.indices.count * job.inner, kThreads * kBatch), job,
           Divider(job.inner), Divider(job.indices.count));
  });
}

template <>
void run(const job::CopyLast& job, const Queue& queue) {
  with_element(job.element_size, [&](auto element) {
    launch(queue, copy_last_kernel<decltype(element)>,
           ceil_div(job.outer * job.segments.members * job.inner, kThreads * kBatch), job,
           Divider(job.inner), Divider(job.segments.members));
  });
}

}  // namespace torchmask::cuda
