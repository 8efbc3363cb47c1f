// Cuts a reduction by an index into the tiles of job::FoldTiles.
#pragma once

#include "index.h"

namespace torchmask {

class Tiles {
 public:
  Tiles(const Tensor& table, const Span& span, const Tensor& members, Reduction reduction,
        bool includes_base, bool in_place);

  // Whether the dtype is reduced in float, the axis is short, and no warp would work long alone.
  bool fit() const { return job_.tiles > 0; }

  // `output` is contiguous. `base` is optional, and may be the output.
  void fold(const Backend& backend, const Indices& indices, const Tensor& base,
            const Tensor& output) const;

 private:
  const Span span_;
  const Tensor& members_;
  job::FoldTiles job_;
};

}  // namespace torchmask
