// embedding's max_norm.
#include "../../core/norms.h"
#include "../floats.h"

namespace torchmask::cpu {
namespace {

// In several vectors of sums, so that no addition waits for the one before.
template <class F>
F sum_of_squares(const F* x, int n) {
  constexpr int kLanes = 16;
  F lanes[kLanes] = {}, sum = 0;
  int c = 0;
  for (; c + kLanes <= n; c += kLanes) {
#pragma omp simd
    for (int k = 0; k < kLanes; ++k) lanes[k] += x[c + k] * x[c + k];
  }
  for (; c < n; ++c) sum += x[c] * x[c];
  for (const F lane : lanes) sum += lane;
  return sum;
}

// `row` has both parts of each complex number.
template <class F>
void limit_norm(const job::LimitNorms& job, const View& row, int64_t length) {
  const Norm<F> norm{F(job.order)};
  F total = norm.identity();
  for (int64_t first = 0; first < length; first += kTile) {
    const int n = overlap(first, kTile, length);
    read_floats<F>(row, job.type, first, n, [&](const F* x) {
      if (job.order == 2) return void(total += sum_of_squares(x, n));
      for (int c = 0; c < n; c += 1 + job.is_complex)
        total =
            norm(total, norm.term(job.is_complex ? std::hypot(x[c], x[c + 1]) : std::fabs(x[c])));
    });
  }
  const F scale = norm.scale_for(total, job.limit);
  for (int64_t first = 0; first < length && scale != 1; first += kTile) {
    const int n = overlap(first, kTile, length);
    read_floats<F>(row, job.type, first, n, [&](const F* x) {
      write_floats<F>(row, job.type, first, n, [&](F* scaled) {
        for (int c = 0; c < n; ++c) scaled[c] = x[c] * scale;
      });
    });
  }
}

}  // namespace

template <>
void run(const job::LimitNorms& job) {
  const int parts = 1 + job.is_complex, size = size_of(job.type);
  const auto limit = job.type == Real::kDouble ? limit_norm<double> : limit_norm<float>;
  parallel_for(job.count, grain_for(job.width * parts * size), [&](int64_t begin, int64_t end) {
    View row;
    if (!row.layout.add_outer_dim(parts, 1) ||
        !row.layout.add_outer_dim(job.width, job.column_stride))
      __builtin_unreachable();
    for (int64_t j = begin; j < end; ++j) {
      if (job.ids[j] == kNoRow) continue;
      row.data = static_cast<char*>(job.table) + job.ids[j] * job.row_stride * size;
      limit(job, row, job.width * parts);
    }
  });
}

}  // namespace torchmask::cpu
