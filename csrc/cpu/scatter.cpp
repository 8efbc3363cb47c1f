// Writes by index that reduce no segments: additions in the indices' order, and copies.
#include <vector>

#include "prefetch.h"
#include "rows.h"
#include "simd/fold.h"
#include "tile.h"

namespace torchmask::cpu {
namespace {

// Adds the rows of indices [begin, end) of outer row `o` to `sums`.
template <class Type, class Index, class T = typename Type::T, class Sum = typename Type::F>
void add_range(const job::AddRows& job, int64_t o, int64_t begin, int64_t end, Sum* sums) {
  const T* values = static_cast<const T*>(job.values.data) + job.values.start(o, 0);
  const auto add_each = [&, stride = job.values.row_stride](auto width) {
    for_each_row<Index>(job.indices, begin, end, [=](int64_t j, int64_t row) {
      if (row == kNoRow) return;
      for (int64_t c = 0; c < width; ++c)
        sums[row * width + c] += Type::template load<1>(values + j * stride + c)[0];
    });
  };
  job.inner == 1 ? add_each(std::integral_constant<int64_t, 1>{}) : add_each(job.inner);
}

// Threads share only work that cannot collide: outer rows, the batches of aligned indices, or parts
// of the list that have sums of their own. The parts depend on the sizes alone.
template <class Type, class Index, class T = typename Type::T, class Sum = typename Type::F>
void add_rows_by(const job::AddRows& job) {
  constexpr auto add = add_range<Type, Index>;
  const Indices& indices = job.indices;
  const int64_t length = indices.aligned ? indices.per_batch.value() : indices.count;
  const int64_t batches = indices.count / length, numel = indices.rows * job.inner;
  const int64_t index_bytes = sizeof(Index) + job.inner * sizeof(Sum);
  const int64_t parts =
      lesser(tuning::kAdditionParts, length / greater(4 * indices.rows, grain_for(index_bytes)));
  Sum* output = static_cast<Sum*>(job.output);

  if (job.outer * batches == 1 && parts > 1) {
    std::vector<Sum> sums((parts - 1) * numel, -Sum{0});  // Adding -0.0 changes nothing.
    parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t k = begin; k < end; ++k) {
        add(job, 0, length * k / parts, length * (k + 1) / parts,
            k == 0 ? output : &sums[(k - 1) * numel]);
      }
    });
    return parallel_for(numel, grain_for(parts * sizeof(Sum)), [&](int64_t begin, int64_t end) {
      for (int64_t k = 0; k < parts - 1; ++k) {
        for (int64_t i = begin; i < end; ++i) output[i] += sums[k * numel + i];
      }
    });
  }
  parallel_for(job.outer * batches, grain_for(length * index_bytes),
               [&](int64_t begin, int64_t end) {
                 for (int64_t o = begin / batches; o * batches < end; ++o) {
                   add(job, o, greater<int64_t>(0, begin - o * batches) * length,
                       lesser(batches, end - o * batches) * length, output + o * numel);
                 }
               });
}

template <class Type>
void add_rows(const job::AddRows& job) {
  job.indices.type == IndexType::kInt32 ? add_rows_by<Type, int32_t>(job)
                                        : add_rows_by<Type, int64_t>(job);
}

}  // namespace

template <>
void run(const job::AddRows& job) {
  switch (job.type) {
    case Number::kHalf:
      return add_rows<generic::Half>(job);
    case Number::kBFloat16:
      return add_rows<generic::BFloat16>(job);
    case Number::kFloat:
      return add_rows<generic::Plain<float>>(job);
    case Number::kDouble:
      return add_rows<generic::Plain<double>>(job);
    case Number::kInt32:
      return add_rows<generic::Plain<uint32_t>>(job);
    default:
      return add_rows<generic::Plain<uint64_t>>(job);
  }
}

template <>
void run(const job::CopyLast& job) {
  const int64_t members = job.segments.members, inner = job.inner;
  with_element(job.element_size, [&](auto element) {
    using T = decltype(element);
    const int64_t grain = grain_for(greater<int64_t>(kCacheLine, inner * sizeof(T)));
    parallel_for(job.outer * members, grain, [&](int64_t begin, int64_t end) {
      for (int64_t o = begin / members, k = begin % members, i = begin; i < end; ++i) {
        if (const int64_t row = job.row_ending_at(k); row != kNoRow) {
          copy_from(job.input, (o * members + job.segments.order[k]) * inner, inner,
                    static_cast<T*>(job.output) + (o * job.segments.rows + row) * inner);
        }
        if (++k == members) k = 0, ++o;
      }
    });
  });
}

}  // namespace torchmask::cpu
