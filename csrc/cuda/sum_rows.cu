// The gradient of a gather. Sorting brings the repeats of a row together. Each thread then sums a
// chunk of the sorted list, and hands the runs that cross its ends to a list 16 times shorter,
// which is summed in the same way. So a row that is named a million times is spread over the whole
// GPU, and the order of the additions is fixed.
#include "floats.cuh"
#include "sort.h"

namespace torchmask::cuda {
namespace {

constexpr int kChunk = 32;

// Entry k adds values[o, order[k], :] to row rows[k].
struct List {
  int64_t length, width;
  uint64_t* rows;
  const int64_t* order;  // Null for 0, 1, 2, ...
  void* values;
};

struct Sum {
  int64_t threads, axis, inner;
  Divider vectors, chunks;
  List list;
  List carried;  // Two entries a chunk: the run that enters it, and the run that leaves.
  void* output;
};

template <class Type>
using Partial = std::conditional_t<std::is_same_v<Type, Double>, Double, Float>;

template <class In, class Out>
__global__ __launch_bounds__(kThreads) void sum_runs_kernel(const Sum op) {
  using F = typename Out::F;
  constexpr int N = kPerVector<BitsOf<Out>>;
  constexpr int kBatch = tuning::kSumVectors * sizeof(BitsOf<Out>) / sizeof(BitsOf<In>);
  if (grid_thread() >= op.threads) return;
  const auto across = op.vectors.divide(grid_thread());
  const auto along = op.chunks.divide(across.quotient);
  const int64_t o = along.quotient, chunk = along.remainder, column = across.remainder * N;
  const int valid = overlap(column, N, op.inner);
  const List& list = op.list;
  const uint64_t none = op.axis;
  const int64_t begin = chunk * kChunk, end = lesser(begin + kChunk, list.length);

  uint64_t row = list.rows[begin];
  bool entered = begin > 0 && list.rows[begin - 1] == row;
  const uint64_t entering = entered ? row : none;
  F sum[N] = {};
  const auto carry = [&](int slot) {
    const int64_t at = (o * op.carried.length + 2 * chunk + slot) * op.carried.width + column;
    Operand<BitsOf<Partial<Out>>>(op.carried.values).store(at, N, narrow<Partial<Out>>(sum));
  };
  const auto end_run = [&] {
    if (row != none && entered) carry(0);
    if (row != none && !entered) {
      const int64_t at = (o * op.axis + row) * op.inner + column;
      Operand<BitsOf<Out>>(op.output).store(at, valid, narrow<Out>(sum));
    }
    entered = false;
#pragma unroll
    for (int e = 0; e < N; ++e) sum[e] = 0;
  };

  for (int64_t first = begin; first < end; first += kBatch) {
    uint64_t rows[kBatch];
    int64_t sources[kBatch];
    Vec<BitsOf<In>, N> terms[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int64_t k = lesser(first + u, end - 1);
      rows[u] = list.rows[k];
      sources[u] = list.order ? list.order[k] : k;
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      terms[u] = Operand<BitsOf<In>>(list.values)
                     .template load<N>((o * list.length + sources[u]) * list.width + column,
                                       first + u < end && rows[u] != none ? valid : 0);
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (rows[u] != row) end_run();
      row = rows[u];
#pragma unroll
      for (int e = 0; e < N; ++e) sum[e] += In::widen(terms[u].get(e));
    }
  }

  // A run that both enters and leaves puts its sum in the first slot and zeros in the second.
  const bool leaves = end < list.length && list.rows[end] == row;
  if (entered || !leaves) end_run();
  if (leaves && row != none) carry(1);
  if (op.carried.rows && o == 0 && column == 0) {
    op.carried.rows[2 * chunk] = entering;
    op.carried.rows[2 * chunk + 1] = leaves ? row : none;
  }
}

template <class Type>
void sum_sorted(const job::SumRows& job, const Queue& queue) {
  constexpr int N = kPerVector<BitsOf<Type>>;
  const int64_t vectors = ceil_div(job.inner, N);
  const SortedRows sorted = sort_rows(job.indices, queue);
  List list{job.indices.count, job.inner, const_cast<uint64_t*>(sorted.rows), sorted.order,
            const_cast<void*>(job.input)};
  for (auto kernel = sum_runs_kernel<Type, Type>; list.length > 0;
       kernel = sum_runs_kernel<Partial<Type>, Type>) {
    const int64_t chunks = ceil_div(list.length, kChunk);
    List carried{};
    if (chunks > 1) {
      carried = {2 * chunks, vectors * N, queue.scratch<uint64_t>(2 * chunks), nullptr,
                 queue.scratch<typename Type::F>(job.outer * 2 * chunks * vectors * N)};
    }
    const Sum op{job.outer * chunks * vectors,
                 job.indices.axis.value(),
                 job.inner,
                 Divider(vectors),
                 Divider(chunks),
                 list,
                 carried,
                 job.output};
    launch(queue, kernel, ceil_div(op.threads, kThreads), op);
    list = carried;
  }
}

template <class F>
__global__ __launch_bounds__(kThreads) void add_atomically_kernel(const job::SumRows job,
                                                                  const Divider inner,
                                                                  const Divider count) {
  const int64_t i = grid_thread();
  const auto within = inner.divide(i);
  const auto [o, j] = count.divide(within.quotient);
  if (o >= job.outer) return;
  const F term = static_cast<const F*>(job.input)[i];
  const int64_t row = job.indices.row(j);
  if (row == kNoRow) return;
  const int64_t at = (o * job.indices.axis.value() + row) * job.inner + within.remainder;
  atomicAdd(static_cast<F*>(job.output) + at, term);
}

}  // namespace

template <>
void run(const job::SumRows& job, const Queue& queue) {
  const int64_t row_bytes = job.inner * size_of(job.type);
  const int64_t terms = job.outer * job.indices.count * job.inner;
  check(cudaMemsetAsync(job.output, 0, job.outer * job.indices.axis.value() * row_bytes,
                        queue.stream));
  if (terms == 0) return;
  if (!job.deterministic && size_of(job.type) >= 4 &&
      (row_bytes < tuning::kAtomicRowBytes || terms < tuning::kAtomicElements)) {
    return launch(
        queue,
        job.type == Real::kFloat ? add_atomically_kernel<float> : add_atomically_kernel<double>,
        ceil_div(terms, kThreads), job, Divider(job.inner), Divider(job.indices.count));
  }
  with_real(job.type, [&](auto type) { sum_sorted<decltype(type)>(job, queue); });
}

}  // namespace torchmask::cuda
