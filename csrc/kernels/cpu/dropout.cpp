#include <memory>

#include "floats.h"

namespace torchmask::cpu {
namespace {

// The keep bits of each tile. If iteration follows the random stream's order, they are generated
// tile by tile. Any other order would repeat Philox calls, so the whole span of the stream is
// generated first, at one bit an element.
class KeepBits {
 public:
  explicit KeepBits(const job::Draws& draws)
      : rule_(draws.rule.load()), positions_(draws.positions), first_(draws.first) {
    if (positions_.is_flat() && first_ % 64 == 0) return;
    const int64_t words = (first_ % 64 + positions_.last_offset()) / 64 + 1;
    stream_.reset(new uint64_t[words]);
    for_each_tile(1, words, 64, [&](int64_t, int64_t, int64_t w, int n) {
      simd().keep_bits(rule_, first_ / 64 + w, n, stream_.get() + w);
    });
    first_ %= 64;
  }

  TileBits tile(int64_t first, int n) const {
    TileBits keep;
    if (stream_) {
      keep.read(stream_.get(), first_, positions_, first, n);
    } else {
      simd().keep_bits(rule_, (first_ + first) / 64, ceil_div(n, 64), keep.words);
    }
    return keep;
  }

 private:
  KeepRule rule_;
  Layout positions_;
  int64_t first_;
  std::unique_ptr<uint64_t[]> stream_;
};

template <class F>
void dropout(const job::Dropout& job) {
  const KeepBits keep(job.draws);
  const auto& arithmetic = std::get<Arithmetic<F>>(simd().arithmetic);
  const Affine<F> affine{F(job.scale), F(job.shift_kept), F(job.shift_dropped)};
  for_each_tile(1, job.numel, sizeof(F), [&](int64_t, int64_t, int64_t first, int n) {
    const auto add = [&](const View& addend, const F* in, F* out) {
      if (!addend.data) return in;
      read_floats<F>(addend, job.output_type, first, n,
                     [&](const F* other) { arithmetic.add(in, other, n, out); });
      return static_cast<const F*>(out);
    };
    read_floats<F>(job.input, job.input_type, first, n, [&](const F* in) {
      write_floats<F>(job.output, job.output_type, first, n, [&](F* out) {
        arithmetic.drop(add(job.bias, in, out), keep.tile(first, n).words, n, affine, out);
        add(job.residual, out, out);
      });
    });
  });
}

// With nothing to add, 16-bit elements need no pass through a buffer of floats.
void dropout_16_bit(const job::Dropout& job) {
  const KeepBits keep(job.draws);
  const auto drop = conversions(job.input_type).drop;
  const Affine<float> affine{float(job.scale), float(job.shift_kept), float(job.shift_dropped)};
  for_each_tile(1, job.numel, sizeof(float), [&](int64_t, int64_t, int64_t first, int n) {
    Tile<uint16_t> input(job.input, first, n);
    Tile<uint16_t>(job.output, first, n).write([&](uint16_t* out) {
      drop(input.read(), keep.tile(first, n).words, n, affine, out);
    });
  });
}

}  // namespace

template <>
void run(const job::Dropout& job) {
  if (size_of(job.input_type) == 2 && job.output_type == job.input_type && !job.bias.data &&
      !job.residual.data)
    return dropout_16_bit(job);
  job.output_type == Number::kDouble ? dropout<double>(job) : dropout<float>(job);
}

}  // namespace torchmask::cpu
