#include "../prefetch.h"
#include "../tile.h"

namespace torchmask::cpu {
namespace {

using tuning::kElementsAhead, tuning::kRowsAhead, tuning::kRowStartBytes;

// A short row goes in pieces of 16 bytes, which may overlap, since calling memmove takes longer.
template <class T>
void copy_row(const T* row, int64_t n, T* output) {
  const int64_t bytes = n * sizeof(T);
  if (bytes < 16 || bytes > tuning::kInlineCopyBytes) return void(std::copy_n(row, n, output));
  const auto* from = reinterpret_cast<const char*>(row);
  auto* to = reinterpret_cast<char*>(output);
  for (int64_t k = 0; k < bytes - 16; k += 16) memcpy(to + k, from + k, 16);
  memcpy(to + bytes - 16, from + bytes - 16, 16);
}

template <class T>
void write_background(const job::Gather& job, T* out, int64_t n) {
  const View& view = job.background.view;
  if (!view.data) {
    std::fill_n(out, n, element_of<T>(job.background.constant));
  } else if (view.data != job.output) {
    copy_from(view, out - static_cast<T*>(job.output), n, out);
  }
}

template <class T, class Index>
class Gatherer {
 public:
  explicit Gatherer(const job::Gather& job)
      : job_(job), index_(static_cast<const Index*>(job.indices.data)), axis_(job.indices.rows) {}

  // Fills output[o, begin:end, :].
  void operator()(int64_t o, int64_t begin, int64_t end) const {
    if (!job_.input.layout.is_flat()) return strided(o, begin, end);
    const T* in = static_cast<const T*>(job_.input.data) + o * axis_ * job_.inner;
    job_.inner == 1 ? elements(in, o, begin, end) : rows(in, o, begin, end);
  }

 private:
  T* output(int64_t o, int64_t j) const {
    return static_cast<T*>(job_.output) + (o * job_.indices.count + j) * job_.inner;
  }

  void elements(const T* in, int64_t o, int64_t begin, int64_t end) const {
    const Index* index = index_;
    const uint64_t axis = axis_;
    T* out = output(o, 0);
    for (int64_t j = begin; j < end; ++j) {
      if (j + kElementsAhead < end) prefetch(in, index[j + kElementsAhead] * sizeof(T));
      const auto row = static_cast<uint64_t>(static_cast<int64_t>(index[j]));
      if (__builtin_expect(row < axis, true)) {
        out[j] = in[row];
      } else if (job_.indices.mode == IndexMode::kFill && !job_.background.view.data) {
        out[j] = element_of<T>(job_.background.constant);
      } else {
        strided(o, j, j + 1);
      }
    }
  }

  void rows(const T* in, int64_t o, int64_t begin, int64_t end) const {
    // Locals stay in registers. Members might alias the output, and be reloaded after each store.
    const Index* index = index_;
    const int64_t inner = job_.inner, row_bytes = inner * sizeof(T);
    // An index below this is its own row. Any other must be resolved.
    const uint64_t direct_length = job_.indices.aligned ? 0 : axis_;
    const bool prefetches = direct_length * row_bytes > tuning::kUncachedBytes;
    T* out = output(o, begin);
    for (int64_t j = begin; j < end; ++j, out += inner) {
      if (prefetches && j + kRowsAhead < end) {
        const uint64_t unchecked = index[j + kRowsAhead];
        for (int64_t byte = 0; byte < lesser(row_bytes, kRowStartBytes); byte += kCacheLine) {
          prefetch(in, unchecked * row_bytes + byte);
        }
      }
      int64_t row = index[j];
      if (__builtin_expect(static_cast<uint64_t>(row) >= direct_length, false))
        row = job_.indices.row(j);
      row == kNoRow ? write_background(job_, out, inner) : copy_row(in + row * inner, inner, out);
    }
  }

  __attribute__((noinline)) void strided(int64_t o, int64_t begin, int64_t end) const {
    for (int64_t j = begin; j < end; ++j) {
      const int64_t row = job_.indices.resolve(index_[j]);
      row == kNoRow
          ? write_background(job_, output(o, j), job_.inner)
          : copy_from(job_.input, (o * axis_ + row) * job_.inner, job_.inner, output(o, j));
    }
  }

  const job::Gather& job_;
  const Index* index_;
  int64_t axis_;
};

// Resolves the indices once for all outer rows, since for a short row that costs more than the
// copy. An index that names no row leaves a gap. If there are gaps, each tile of the output is
// filled with the background first, and the columns that have a source are copied over it.
template <class T, class Index>
void gather_by_offsets(const job::Gather& job) {
  const int64_t n = job.indices.count * job.inner, step = job.indices.rows * job.inner;
  int64_t offsets[tuning::kSharedOffsets];
  for (int64_t j = 0; j < job.indices.count; ++j) {
    const int64_t row = job.indices.resolve(static_cast<const Index*>(job.indices.data)[j]);
    for (int64_t c = 0; c < job.inner; ++c)
      offsets[j * job.inner + c] = row == kNoRow ? kNoRow : row * job.inner + c;
  }
  const auto copy_rows = [&](int64_t o, int64_t rows) {
    const T* in = static_cast<const T*>(job.input.data) + o * step;
    T* out = static_cast<T*>(job.output) + o * n;
    const int64_t length = n, stride = step;  // Local, so that no store can alias them.
    const bool has_gaps = std::count(offsets, offsets + n, kNoRow) > 0;
    if (has_gaps) write_background(job, out, rows * length);
    for (; rows > 0; --rows, in += stride, out += length) {
      for (int64_t k = 0; k < length; ++k) {
        if (!has_gaps || offsets[k] != kNoRow) out[k] = in[offsets[k]];
      }
    }
  };
  const int64_t tile_rows = kTile / n;
  parallel_for(job.outer, grain_for(n * greater<int>(8, sizeof(T))), [&](int64_t o, int64_t end) {
    for (; o < end; o += tile_rows) copy_rows(o, lesser(tile_rows, end - o));
  });
}

template <class T, class Index>
void gather(const job::Gather& job) {
  const bool is_short = job.outer > 1 && job.indices.count * job.inner <= tuning::kSharedOffsets;
  if (is_short && job.input.layout.is_flat() && !job.indices.aligned)
    return gather_by_offsets<T, Index>(job);
  const Gatherer<T, Index> gather_range(job);
  const int64_t count = job.indices.count;
  const int64_t grain = grain_for(greater<int64_t>(16, job.inner * sizeof(T)));
  parallel_for(job.outer * count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t o = begin / count; o * count < end; ++o) {
      gather_range(o, greater<int64_t>(0, begin - o * count), lesser(count, end - o * count));
    }
  });
}

}  // namespace

template <>
void run(const job::Gather& job) {
  with_element(job.element_size, [&](auto element) {
    using T = decltype(element);
    job.indices.type == IndexType::kInt32 ? gather<T, int32_t>(job) : gather<T, int64_t>(job);
  });
}

}  // namespace torchmask::cpu
