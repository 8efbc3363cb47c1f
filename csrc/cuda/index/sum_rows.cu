// The gradient of a gather, as a sort and a segmented reduction. Each thread sums one chunk of the
// sorted list. Segments that cross a chunk's ends go, as partial sums, to a list 16 times shorter,
// which is reduced in the same way. So a row that is indexed a million times is spread over the
// whole GPU, and the order of the additions is fixed.
#include "../support/floats.cuh"
#include "columns.cuh"
#include "sort.h"

namespace torchmask::cuda {
namespace {

constexpr int kChunk = 32;

// Entry k adds values[o, order[k], :] to row rows[k].
template <class Number>
struct List {
  int64_t length, width;
  const Number* rows;
  const Number* order;  // Null for 0, 1, 2, ...
  const void* values;
};

template <class Number>
struct Sum {
  int64_t threads, axis, inner;
  Divider vectors, chunks;
  List<Number> list;
  // The next list has two entries a chunk: the run that enters it, and the run that leaves. Its
  // rows are whole vectors, one from each thread.
  Number* carried_rows;
  void* carried_values;
  void* output;
};

template <class Type>
using Partial = std::conditional_t<std::is_same_v<Type, Double>, Double, Float>;

template <class Number, class In, template <int> class InColumns, class Out,
          template <int> class OutColumns>
__global__ __launch_bounds__(kThreads) void sum_runs_kernel(const Sum<Number> op) {
  using F = typename Out::F;
  constexpr int N = kPerVector<BitsOf<Out>>;
  using Terms = typename InColumns<N>::template Elements<BitsOf<In>>;
  constexpr int kBatch = tuning::kSumVectors * 16 / sizeof(Terms);
  if (grid_thread() >= op.threads) return;
  const auto across = op.vectors.divide(grid_thread());
  const auto along = op.chunks.divide(across.quotient);
  const int64_t o = along.quotient, chunk = along.remainder, vector = across.remainder;
  const InColumns<N> in_columns(vector, op.vectors, op.inner);
  const OutColumns<N> out_columns(vector, op.vectors, op.inner);
  const List<Number>& list = op.list;
  const Number none = op.axis;
  const int64_t begin = chunk * kChunk, end = lesser(begin + kChunk, list.length);

  Number row = list.rows[begin];
  bool entered = begin > 0 && list.rows[begin - 1] == row;
  const Number entering = entered ? row : none;
  F sum[N] = {};
  const auto carry = [&](int slot) {
    const int64_t at = ((2 * across.quotient + slot) * op.vectors.value() + vector) * N;
    Operand<BitsOf<Partial<Out>>>(op.carried_values).store(at, Whole{}, narrow<Partial<Out>>(sum));
  };
  const auto end_run = [&] {
    if (row != none && entered) carry(0);
    if (row != none && !entered) {
      out_columns.store(static_cast<BitsOf<Out>*>(op.output) + (o * op.axis + row) * op.inner,
                        narrow<Out>(sum));
    }
    entered = false;
#pragma unroll
    for (int e = 0; e < N; ++e) sum[e] = 0;
  };

  const auto* values = static_cast<const BitsOf<In>*>(list.values) + o * list.length * list.width;
  for (int64_t first = begin; first < end; first += kBatch) {
    Number rows[kBatch], sources[kBatch];
    Terms terms[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int64_t k = lesser(first + u, end - 1);
      rows[u] = list.rows[k];
      sources[u] = list.order ? list.order[k] : k;
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const auto* source = values + sources[u] * list.width;
      if (first + u < end && rows[u] != none) terms[u] = in_columns.load(source);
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
  if (op.carried_rows && o == 0 && vector == 0) {
    op.carried_rows[2 * chunk] = entering;
    op.carried_rows[2 * chunk + 1] = leaves ? row : none;
  }
}

template <class Number, class Type, template <int> class Columns>
void sum_sorted(const job::SumRows& job, const Queue& queue) {
  constexpr int N = kPerVector<BitsOf<Type>>;
  const int64_t vectors = ceil_div(job.inner, N);
  const auto sorted = sort_rows<Number>(job.indices, queue);
  List<Number> list{job.indices.count, job.inner, sorted.rows, sorted.order, job.input};
  for (auto kernel = sum_runs_kernel<Number, Type, Columns, Type, Columns>; list.length > 0;
       kernel = sum_runs_kernel<Number, Partial<Type>, AdjacentColumns, Type, Columns>) {
    const int64_t chunks = ceil_div(list.length, kChunk), carried = chunks > 1 ? 2 * chunks : 0;
    const Sum<Number> op{
        job.outer * chunks * vectors,
        job.indices.axis.value(),
        job.inner,
        Divider(vectors),
        Divider(chunks),
        list,
        carried ? queue.scratch<Number>(carried) : nullptr,
        carried ? queue.scratch<typename Type::F>(job.outer * carried * vectors * N) : nullptr,
        job.output};
    launch(queue, kernel, ceil_div(op.threads, kThreads), op);
    list = {carried, vectors * N, op.carried_rows, nullptr, op.carried_values};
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
  const bool aligned = row_bytes % 16 == 0 && Operand<char>(job.input).is_aligned() &&
                       Operand<char>(job.output).is_aligned();
  with_real(job.type, [&](auto type) {
    using Type = decltype(type);
    if (greater(job.indices.axis.value(), job.indices.count) > INT32_MAX) {
      return sum_sorted<uint64_t, Type, SpreadColumns>(job, queue);
    }
    aligned ? sum_sorted<uint32_t, Type, AdjacentColumns>(job, queue)
            : sum_sorted<uint32_t, Type, SpreadColumns>(job, queue);
  });
}

}  // namespace torchmask::cuda
