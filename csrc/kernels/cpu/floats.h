// Tiles of any real type, seen in the type F that the arithmetic runs in.
#pragma once

#include "tile.h"

namespace torchmask::cpu {

inline const Conversions& conversions(Number type) {
  return type == Number::kHalf ? simd().half : simd().bfloat16;
}

// Calls `use` with elements [first, first + n), n <= kTile.
template <class F, class Use>
void read_floats(const View& view, Number type, int64_t first, int n, const Use& use) {
  if constexpr (std::is_same_v<F, float>) {
    if (size_of(type) == 2) {
      alignas(64) float wide[kTile];
      conversions(type).widen(Tile<uint16_t>(view, first, n).read(), n, wide);
      return use(wide);
    }
  }
  use(Tile<F>(view, first, n).read());
}

// Calls `produce` with the place for elements [first, first + n), n <= kTile.
template <class F, class Producer>
void write_floats(const View& view, Number type, int64_t first, int n, const Producer& produce) {
  if constexpr (std::is_same_v<F, float>) {
    if (size_of(type) == 2) {
      alignas(64) float wide[kTile];
      produce(wide);
      return Tile<uint16_t>(view, first, n).write([&](uint16_t* out) {
        conversions(type).narrow(wide, n, out);
      });
    }
  }
  Tile<F>(view, first, n).write(produce);
}

}  // namespace torchmask::cpu
