#include <memory>

#include "floats.h"

namespace torchmask::cpu {
namespace {

// The keep bits of each tile. If iteration follows the random stream's order, they are generated
// tile by tile. Any other order would repeat Philox calls, so the whole span of the stream is
// generated first, at one bit an element.
class KeepBits {
 public:
  explicit KeepBits(const job::Draws& draws) : draws_(draws), rule_(draws.rule.load()) {
    if (draws.positions.is_flat() && draws.first % 64 == 0) return;
    const int64_t words = (draws.first % 64 + draws.positions.last_offset()) / 64 + 1;
    stream_.reset(new uint64_t[words]);
    for_each_tile(1, words, 64, [&](int64_t, int64_t, int64_t w, int n) {
      simd().keep_bits(rule_, draws.first / 64 + w, n, stream_.get() + w);
    });
  }

  TileBits tile(int64_t first, int n) const {
    TileBits keep;
    if (stream_) {
      keep.read(stream_.get(), draws_.first % 64, draws_.positions, first, n);
    } else {
      simd().keep_bits(rule_, (draws_.first + first) / 64, ceil_div(n, 64), keep.words);
    }
    return keep;
  }

 private:
  const job::Draws& draws_;
  KeepRule rule_;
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

}  // namespace

template <>
void run(const job::Dropout& job) {
  job.output_type == Real::kDouble ? dropout<double>(job) : dropout<float>(job);
}

template <>
void run(const job::KeepMask& job) {
  const KeepBits keep(job.draws);
  for_each_tile(1, job.numel, 4, [&](int64_t, int64_t, int64_t first, int n) {
    uint8_t* out = job.output + first;
    std::fill_n(out, n, 0);
    moves<uint8_t>().blend(1, out, keep.tile(first, n).words, n, out);
  });
}

}  // namespace torchmask::cpu
