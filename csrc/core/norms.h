// The arithmetic of a vector norm of any order, as torch.linalg.vector_norm defines it.
#pragma once

#include "segments.h"

namespace torchmask {

template <class F>
struct Norm {
  F order;

  TM_INLINE F identity() const { return order == -HUGE_VAL ? HUGE_VAL : 0; }

  TM_INLINE F term(F magnitude) const {
    if (order == 2) return magnitude * magnitude;
    if (order == 0) return magnitude != 0;
    return order == 1 || is_extreme() ? magnitude : std::pow(magnitude, order);
  }

  TM_INLINE F operator()(F a, F b) const { return is_extreme() ? extreme(order > 0, a, b) : a + b; }

  // What brings a vector with this total of terms down to the limit, as torch's embedding does.
  TM_INLINE F scale_for(F total, F limit) const {
    const F norm = order == 2                                 ? std::sqrt(total)
                   : order == 0 || order == 1 || is_extreme() ? total
                                                              : std::pow(total, 1 / order);
    return norm > limit ? limit / (norm + F(1e-7)) : 1;
  }

 private:
  TM_INLINE bool is_extreme() const { return std::fabs(order) == HUGE_VAL; }
};

}  // namespace torchmask
