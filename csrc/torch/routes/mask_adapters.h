#pragma once

#include "../support/memory.h"
#include "route.h"
#include "thresholds.h"

namespace torchmask::routes {

inline bool is_mask_for(const Tensor& mask, const Tensor& self) {
  return mask.scalar_type() == at::kBool && mask.device() == self.device();
}

inline bool mask_pays(const Thresholds& thresholds, const Tensor& self, const Tensor& mask) {
  return is_mask_for(mask, self) && pays(thresholds, self, self.numel()) && suits_kernels(mask);
}

inline const Thresholds& for_writing_by(const Tensor& mask, const Tensor& self) {
  const bool covers_elements =
      mask.numel() == self.numel() && (mask.dim() == 0 || mask.stride(-1) != 0);
  return covers_elements ? kCountingMask : kMaskedRows;
}

// Whether a kernel can write straight to `self`. torch refuses what overlaps, or warns of it.
template <class... Others>
bool can_change(const Tensor& self, const Others&... others) {
  return self.is_contiguous() && !(share_memory(self, others) || ...);
}

// Calls either form of a function that define_writers made.
template <class... Args>
Tensor write(bool in_place, const std::string& name, const Tensor& self, const Args&... args) {
  if (!in_place) return call(name, self, args...);
  call(name + "_", writable(self), args...);
  return self;
}

inline OptionalTensor masked_select(const Tensor& self, const Tensor& mask) {
  if (!mask_pays(kCountingMask, self, mask)) return {};
  return call("masked_select", self, mask, kNone, kNone, kNone, 0, kNone);
}

template <bool kInPlace>
OptionalTensor masked_scatter(const Tensor& self, const Tensor& mask, const Tensor& source) {
  if (!mask_pays(for_writing_by(mask, self), self, mask) ||
      (kInPlace && !can_change(self, mask, source)))
    return {};
  return write(kInPlace, "masked_scatter", self, mask, kNone, kNone, source, false);
}

template <bool kInPlace, class Value>
OptionalTensor masked_fill(const Tensor& self, const Tensor& mask, const Value& value) {
  if (!mask_pays(kFill, self, mask) || (kInPlace && !can_change(self, mask))) return {};
  if constexpr (std::is_same_v<Value, Tensor>) {
    if (!value.is_cpu() && value.device() != self.device()) return {};
    return write(kInPlace, "masked_fill", self, mask, kNone, 0, value);
  } else {
    return write(kInPlace, "masked_fill", self, mask, kNone, value, kNone);
  }
}

inline OptionalTensor positions(const Tensor& self, const OptionalSize& size, int64_t fill_value) {
  if (self.dim() == 0 || !pays(kCountingMask, self, self.numel())) return {};
  return call("nonzero", self, kNone, kNone, size, fill_value);
}

inline OptionalTensor nonzero(const Tensor& self) { return positions(self, {}, -1); }

inline OptionalTensor nonzero_static(const Tensor& self, SymInt size, int64_t fill_value) {
  return positions(self, size, fill_value);
}

}  // namespace torchmask::routes
