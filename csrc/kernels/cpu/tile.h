// CPU kernels work a tile at a time. A strided operand passes through a buffer in L1, so the SIMD
// primitives only ever see contiguous memory.
#pragma once

#include <algorithm>

#include "run.h"
#include "simd/simd.h"

namespace torchmask::cpu {

constexpr int kTile = PackedMask::kTile;
constexpr int kTileWords = PackedMask::kWordsPerTile;

// Calls body(o, tile, first, n) for each tile of each of `outer` rows of `numel` elements.
template <class Body>
void for_each_tile(int64_t outer, int64_t numel, int element_size, const Body& body) {
  const int64_t tiles = ceil_div(numel, kTile);
  parallel_for(outer * tiles, grain_for(kTile * element_size), [&](int64_t begin, int64_t end) {
    int64_t o = begin / tiles, tile = begin % tiles;
    for (int64_t i = begin; i < end; ++i) {
      body(o, tile, tile * kTile, overlap(tile * kTile, kTile, numel));
      if (++tile == tiles) tile = 0, ++o;
    }
  });
}

// Calls body(done, run) for the runs that make up elements [first, first + n). They may be too
// short to pay for a division, so it steps along the second dim.
template <class Body>
void for_each_run(const Layout& layout, int64_t first, int64_t n, const Body& body) {
  if (layout.ndim == 1) return body(0, Run{first * layout.strides[0], layout.strides[0], n});
  const int64_t length = layout.sizes[0].value(), step = layout.strides[1];
  for (int64_t done = 0; done < n;) {
    Run run = layout.run(first + done);
    const auto [row, column] = layout.sizes[0].divide(first + done);
    int64_t start = run.offset - column * run.stride;
    for (int64_t rows = layout.sizes[1].value() - layout.sizes[1].divide(row).remainder;
         rows > 0 && done < n; --rows) {
      body(done, Run{run.offset, run.stride, lesser(run.length, n - done)});
      done += run.length;
      run = {start += step, run.stride, length};
    }
  }
}

template <class T>
void copy_from(const View& view, int64_t first, int64_t n, T* out) {
  for_each_run(view.layout, first, n, [&](int64_t done, Run run) {
    const T* in = static_cast<const T*>(view.data) + run.offset;
    if (run.stride == 1) {
      std::copy_n(in, run.length, out + done);
    } else {
      for (int64_t k = 0; k < run.length; ++k) out[done + k] = in[k * run.stride];
    }
  });
}

// One operand's tile, in place when it is contiguous and else in the buffer.
template <class T>
class Tile {
 public:
  Tile(const View& view, int64_t first, int n) : view_(view), first_(first), n_(n) {
    const Run run = view.layout.run(first);
    data_ = run.stride == 1 && run.length >= n ? static_cast<T*>(view.data) + run.offset : buffer_;
  }

  const T* read() {
    if (data_ == buffer_) copy_from(view_, first_, n_, buffer_);
    return data_;
  }

  template <class Producer>
  void write(const Producer& produce) {
    produce(data_);
    if (data_ != buffer_) return;
    for_each_run(view_.layout, first_, n_, [&](int64_t done, Run run) {
      T* out = static_cast<T*>(view_.data) + run.offset;
      for (int64_t k = 0; k < run.length; ++k) out[k * run.stride] = buffer_[done + k];
    });
  }

  // Stores only the elements whose bits are set, since other threads may be writing the rest.
  void write_where(const uint64_t* bits, const T* values) {
    if (data_ != buffer_) return moves<T>().store_where(values, bits, n_, data_);
    for_each_run(view_.layout, first_, n_, [&](int64_t done, Run run) {
      T* out = static_cast<T*>(view_.data) + run.offset;
      for (int64_t k = 0, i = done; k < run.length; ++k, ++i) {
        if (bits[i / 64] >> i % 64 & 1) out[k * run.stride] = values[i];
      }
    });
  }

 private:
  const View& view_;
  int64_t first_;
  int n_;
  T* data_;
  alignas(64) T buffer_[kTile];
};

// One tile of a mask.
struct TileBits {
  uint64_t words[kTileWords] = {};

  // Reads elements [first, first + n) through `layout`, whose offset 0 is bit `origin` of `stored`.
  void read(const uint64_t* stored, int64_t origin, const Layout& layout, int64_t first, int n) {
    for_each_run(layout, first, n, [&](int64_t done, Run run) {
      copy(stored, origin + run.offset, run.stride, done, run.length);
    });
  }

  void read(const MaskView& mask, int64_t first, int n) {
    if (mask.element_size == MaskView::kBits) {
      return read(static_cast<const uint64_t*>(mask.data), 0, mask.layout, first, n);
    }
    with_element(mask.element_size, [&](auto element) {
      using T = decltype(element);
      Tile<T> tile(mask, first, n);
      moves<T>().pack(tile.read(), n, mask.significant, words);
    });
  }

  // Reads a tile of a packed mask, keeping only the mask's first `limit` true elements. Returns how
  // many of them are in this tile.
  int read(const PackedMask& mask, int64_t tile, int64_t limit) {
    const int64_t prefix_count = mask.count_before_tile(tile);
    const int64_t end = tile + 1 < mask.tiles() ? mask.count_before_tile(tile + 1) : mask.count();
    if (prefix_count >= limit) return 0;
    std::copy_n(mask.words() + tile * kTileWords, kTileWords, words);
    int w = kTileWords - 1;
    for (int64_t excess = end - limit; excess > 0; --excess) {
      while (!words[w]) --w;
      words[w] ^= uint64_t{1} << (63 - __builtin_clzll(words[w]));
    }
    return lesser(end, limit) - prefix_count;
  }

 private:
  // Sets the n bits from `place` on, which must be clear, to every `stride`-th bit from `at`.
  void copy(const uint64_t* stored, uint64_t at, int64_t stride, unsigned place, unsigned n) {
    const auto bit = [&](uint64_t at) { return stored[at / 64] >> at % 64 & 1; };
    for (unsigned i = place, end = place + n, count; i < end; i += count, at += count * stride) {
      if (stride == 0 && i % 64 == 0 && end - i >= 64) {
        count = (end - i) / 64 * 64;
        std::fill_n(words + i / 64, count / 64, -bit(at));
        continue;
      }
      count = lesser(end - i, 64 - i % 64);  // As far as the end of a word.
      uint64_t found = 0;
      if (stride == 0) {
        found = -bit(at);
      } else if (stride == 1) {
        found = stored[at / 64] >> at % 64;
        if (at % 64 + count > 64) found |= stored[at / 64 + 1] << (64 - at % 64);
      } else {
        for (unsigned k = 0; k < count; ++k) found |= bit(at + k * stride) << k;
      }
      words[i / 64] |= (found & ~uint64_t{0} >> (64 - count)) << i % 64;
    }
  }
};

}  // namespace torchmask::cpu
