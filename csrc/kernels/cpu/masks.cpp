// The kernels that select, scatter and fill by a mask, a tile at a time.
#include "numbers.h"

namespace torchmask::cpu {
namespace {

// sums[k] += values[k], or += values[0] if that repeats.
void add_values(Number type, const void* values, bool repeats, int n, void* sums) {
  with_accumulator(type, [&](auto zero) {
    using F = decltype(zero);
    alignas(64) F value_buffer[kTile], buffer[kTile];
    const F* terms = widen(type, values, 0, repeats ? 1 : n, value_buffer);
    const F* old = widen(type, sums, 0, n, buffer);
    for (int k = 0; k < n; ++k) buffer[k] = plus(old[k], terms[repeats ? 0 : k]);
    narrow(type, buffer, n, sums, 0);
  });
}

}  // namespace

template <>
void run(const job::Compress& job) {
  with_element(job.element_size, [&](auto element) {
    using T = decltype(element);
    const int64_t numel = job.mask.numel;
    for_each_tile(job.outer, numel, sizeof(T), [&](int64_t o, int64_t tile, int64_t first, int n) {
      TileBits bits;
      const int count = bits.read(job.mask, tile, job.size);
      if (count == 0) return;
      T* out = static_cast<T*>(job.output) + o * job.size + job.mask.count_before_tile(tile);
      moves<T>().compress(Tile<T>(job.input, o * numel + first, n).read(), bits.words, n, count,
                          out);
    });
  });
}

template <>
void run(const job::Positions& job) {
  for_each_tile(1, job.mask.numel, 4 * job.dims, [&](int64_t, int64_t tile, int64_t first, int n) {
    TileBits bits;
    const int count = bits.read(job.mask, tile, job.size);
    if (count == 0) return;
    int64_t* out = job.output + job.mask.count_before_tile(tile) * job.row_stride;
    if (job.dims == 1) return simd().positions(bits.words, n, count, first, out);

    int64_t rest[kTile];
    simd().positions(bits.words, n, count, first, rest);
    const int64_t row_stride = job.row_stride;
    for (int d = job.dims - 1; d > 0; --d) {
      const Divider size = job.shape[d];
      int64_t* column = out + d * job.dim_stride;
      for (int k = 0; k < count; ++k) {
        const auto split = size.divide(rest[k]);
        column[k * row_stride] = split.remainder;
        rest[k] = split.quotient;
      }
    }
    for (int k = 0; k < count; ++k) out[k * row_stride] = rest[k];
  });
}

template <>
void run(const job::Pad& job) {
  const int64_t used = *job.count * job.inner, length = job.size * job.inner;
  if (used >= length) return;
  with_element(job.element_size, [&](auto element) {
    using T = decltype(element);
    for_each_tile(job.outer, length - used, sizeof(T),
                  [&](int64_t o, int64_t, int64_t first, int n) {
                    T* out = static_cast<T*>(job.output) + o * length + used + first;
                    std::fill_n(out, n, element_of<T>(job.constant));
                  });
  });
}

template <>
void run(const job::Merge& job) {
  with_element(job.element_size, [&](auto element) {
    using T = decltype(element);
    const int64_t numel = job.sources[0].mask.numel;
    // Read in place of a background. Filling the output first would stall on its cache misses.
    alignas(64) T constants[kTile];
    if (!job.background.view.data) {
      std::fill_n(constants, overlap(0, kTile, numel), element_of<T>(job.background.constant));
    }
    for_each_tile(job.outer, numel, sizeof(T), [&](int64_t o, int64_t tile, int64_t first, int n) {
      T* out = static_cast<T*>(job.output) + o * numel + first;
      const auto merge_over = [&](const T* base) {
        alignas(64) T buffer[kTile];
        const bool in_place = base == out;
        T* merged = in_place ? buffer : out;
        for (int s = 0; s < job.count; ++s) {
          const job::Merge::Source& source = job.sources[s];
          TileBits bits;
          const int count = bits.read(source.mask, tile, source.size);
          if (count == 0) continue;
          const T* values = static_cast<const T*>(source.values);
          if (!source.repeats) values += o * source.size + source.mask.count_before_tile(tile);
          if (job.adds) {
            alignas(64) T sums[kTile];
            moves<T>().compress(base, bits.words, n, count, sums);
            add_values(job.type, values, source.repeats, count, sums);
            moves<T>().expand(sums, base, bits.words, n, count, merged);
          } else if (source.repeats) {
            moves<T>().blend(*values, base, bits.words, n, merged);
          } else {
            moves<T>().expand(values, base, bits.words, n, count, merged);
          }
          if (in_place) moves<T>().store_where(merged, bits.words, n, out);
          base = out;
        }
        if (base != out) std::copy_n(base, n, out);
      };
      if (job.background.view.data) {
        merge_over(Tile<T>(job.background.view, o * numel + first, n).read());
      } else {
        merge_over(constants);
      }
    });
  });
}

template <>
void run(const job::Fill& job) {
  with_element(job.element_size, [&](auto element) {
    using T = decltype(element);
    const T value = job.value ? *static_cast<const T*>(job.value) : element_of<T>(job.constant);
    const bool in_place = job.input.data == job.output.data;
    alignas(64) T values[kTile];
    if (in_place) std::fill_n(values, overlap(0, kTile, job.numel), value);
    for_each_tile(1, job.numel, sizeof(T), [&](int64_t, int64_t, int64_t first, int n) {
      TileBits bits;
      bits.read(job.mask, first, n);
      if (in_place) return Tile<T>(job.output, first, n).write_where(bits.words, values);
      if (job.invert) {
        for (uint64_t& word : bits.words) word = ~word;
      }
      Tile<T>(job.output, first, n).write([&](T* out) {
        moves<T>().blend(value, Tile<T>(job.input, first, n).read(), bits.words, n, out);
      });
    });
  });
}

}  // namespace torchmask::cpu
