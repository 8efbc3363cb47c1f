// Writes by index that reduce no segments: additions in the indices' order, and copies.
#include "rows.h"
#include "simd/generic.h"
#include "tile.h"

namespace torchmask::cpu {
namespace {

template <class T>
T unchanged(T value) {
  return value;
}

template <auto Widen>
float widened(uint16_t bits) {
  float value;
  Widen(&bits, 1, &value);
  return value;
}

// Threads share only work that cannot collide: outer rows, and the batches of aligned indices.
template <class T, class Sum, Sum (*Widen)(T), class Index>
void add_rows_by(const job::AddRows& job) {
  const Indices& indices = job.indices;
  const int64_t length = indices.aligned ? indices.per_batch.value() : indices.count;
  const int64_t batches = indices.count / length;
  const int64_t grain = grain_for(length * (sizeof(Index) + job.inner * sizeof(Sum)));
  parallel_for(job.outer * batches, grain, [&](int64_t begin, int64_t end) {
    const int64_t inner = job.inner, stride = job.values.row_stride;
    for (int64_t o = begin / batches; o * batches < end; ++o) {
      const T* values = static_cast<const T*>(job.values.data) + job.values.start(o, 0);
      Sum* sums = static_cast<Sum*>(job.output) + o * indices.rows * inner;
      const auto add_each = [&](auto width) {
        for_each_row<Index>(indices, greater<int64_t>(0, begin - o * batches) * length,
                            lesser(batches, end - o * batches) * length,
                            [=](int64_t j, int64_t row) {
                              if (row == kNoRow) return;
                              for (int64_t c = 0; c < width; ++c)
                                sums[row * width + c] += Widen(values[j * stride + c]);
                            });
      };
      inner == 1 ? add_each(std::integral_constant<int64_t, 1>{}) : add_each(inner);
    }
  });
}

template <class T, class Sum = T, Sum (*Widen)(T) = unchanged<T>>
void add_rows(const job::AddRows& job) {
  job.indices.type == IndexType::kInt32 ? add_rows_by<T, Sum, Widen, int32_t>(job)
                                        : add_rows_by<T, Sum, Widen, int64_t>(job);
}

}  // namespace

template <>
void run(const job::AddRows& job) {
  switch (job.type) {
    case Number::kHalf:
      return add_rows<uint16_t, float, widened<generic::widen_half>>(job);
    case Number::kBFloat16:
      return add_rows<uint16_t, float, widened<generic::widen_bfloat16>>(job);
    case Number::kFloat:
      return add_rows<float>(job);
    case Number::kDouble:
      return add_rows<double>(job);
    case Number::kInt32:
      return add_rows<uint32_t>(job);
    default:
      return add_rows<uint64_t>(job);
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
