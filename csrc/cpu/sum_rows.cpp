// Each thread owns a range of output rows and adds to them in the indices' order, so the sums do
// not depend on the number of threads.
#include <utility>
#include <vector>

#include "floats.h"

namespace torchmask::cpu {
namespace {

// Calls body(row, j) for each index j that names a row in [begin, end).
template <class Body>
void for_each_owned(const Indices& indices, int64_t begin, int64_t end, const Body& body) {
  for (int64_t j = 0; j < indices.count; ++j) {
    const int64_t row = indices.row(j);
    if (row >= begin && row < end) body(row, j);
  }
}

template <class F>
void sum_in_place(const job::SumRows& job, int64_t o, int64_t begin, int64_t end) {
  const int64_t inner = job.inner;
  const F* in = static_cast<const F*>(job.input) + o * job.indices.count * inner;
  F* out = static_cast<F*>(job.output) + o * job.indices.axis.value() * inner;
  for_each_owned(job.indices, begin, end, [&](int64_t row, int64_t j) {
    for (int64_t c = 0; c < inner; ++c) out[row * inner + c] += in[j * inner + c];
  });
}

// A 16-bit output cannot hold a running sum, so the repeats of a row are brought together first.
void sum_sorted(const job::SumRows& job, int64_t o, int64_t begin, int64_t end) {
  const int64_t inner = job.inner;
  const auto* in = static_cast<const uint16_t*>(job.input) + o * job.indices.count * inner;
  auto* out = static_cast<uint16_t*>(job.output) + o * job.indices.axis.value() * inner;
  std::vector<std::pair<int64_t, int64_t>> uses;
  for_each_owned(job.indices, begin, end,
                 [&](int64_t row, int64_t j) { uses.emplace_back(row, j); });
  std::sort(uses.begin(), uses.end());

  const Conversions& convert = conversions(job.type);
  for (size_t first = 0, last = 0; first < uses.size(); first = last) {
    const int64_t row = uses[first].first;
    while (last < uses.size() && uses[last].first == row) ++last;
    for (int64_t c = 0; c < inner; c += kTile) {
      const int n = overlap(c, kTile, inner);
      float sum[kTile], term[kTile];
      std::fill_n(sum, n, 0.0f);
      for (size_t use = first; use < last; ++use) {
        convert.widen(in + uses[use].second * inner + c, n, term);
        for (int k = 0; k < n; ++k) sum[k] += term[k];
      }
      convert.narrow(sum, n, out + row * inner + c);
    }
  }
}

}  // namespace

template <>
void run(const job::SumRows& job) {
  const int64_t rows = job.indices.axis.value(), row_bytes = job.inner * size_of(job.type);
  const auto sum = job.type == Real::kDouble  ? sum_in_place<double>
                   : job.type == Real::kFloat ? sum_in_place<float>
                                              : sum_sorted;
  const int64_t work_per_row = row_bytes * (1 + job.indices.count / rows);
  parallel_for(job.outer * rows, grain_for(work_per_row), [&](int64_t begin, int64_t end) {
    memset(static_cast<char*>(job.output) + begin * row_bytes, 0, (end - begin) * row_bytes);
    for (int64_t o = begin / rows; o * rows < end; ++o) {
      sum(job, o, greater<int64_t>(0, begin - o * rows), end - o * rows);
    }
  });
}

}  // namespace torchmask::cpu
