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

// Both forms of a function that define_writers made.
template <class... Args>
class Writer {
 public:
  Writer(const char* name, const char* in_place_name)
      : out_of_place_(name), in_place_(in_place_name) {}

  Tensor operator()(bool in_place, const Tensor& self, Args... args) const {
    if (!in_place) return out_of_place_(self, args...);
    in_place_(writable(self), args...);
    return self;
  }

 private:
  Operator<Tensor(const Tensor&, Args...)> out_of_place_;
  Operator<void(const Tensor&, Args...)> in_place_;
};

inline OptionalTensor masked_select(const Tensor& self, const Tensor& mask) {
  static const Operator<Tensor(const Tensor&, const Tensor&, OptionalShape, OptionalSize,
                               OptionalSize, const Scalar&, const OptionalTensor&)>
      ours("masked_select");
  if (!mask_pays(kCountingMask, self, mask)) return {};
  return ours(self, mask, {}, {}, {}, 0, {});
}

template <bool kInPlace>
OptionalTensor masked_scatter(const Tensor& self, const Tensor& mask, const Tensor& source) {
  static const Writer<const Tensor&, OptionalShape, OptionalSize, const Tensor&, bool> ours(
      "masked_scatter", "masked_scatter_");
  if (!mask_pays(for_writing_by(mask, self), self, mask) ||
      (kInPlace && !can_change(self, mask, source)))
    return {};
  return ours(kInPlace, self, mask, {}, {}, source, false);
}

template <bool kInPlace, class Value>
OptionalTensor masked_fill(const Tensor& self, const Tensor& mask, const Value& value) {
  static const Writer<const Tensor&, OptionalShape, const Scalar&, const OptionalTensor&> ours(
      "masked_fill", "masked_fill_");
  if (!mask_pays(kFill, self, mask) || (kInPlace && !can_change(self, mask))) return {};
  if constexpr (std::is_same_v<Value, Tensor>) {
    if (!value.is_cpu() && value.device() != self.device()) return {};
    return ours(kInPlace, self, mask, {}, 0, value);
  } else {
    return ours(kInPlace, self, mask, {}, value, {});
  }
}

inline OptionalTensor positions(const Tensor& self, const OptionalSize& size, int64_t fill_value) {
  static const Operator<Tensor(const Tensor&, OptionalShape, OptionalSize, OptionalSize, int64_t)>
      ours("nonzero");
  if (self.dim() == 0 || !pays(kCountingMask, self, self.numel())) return {};
  return ours(self, {}, {}, size, fill_value);
}

inline OptionalTensor nonzero(const Tensor& self) { return positions(self, {}, -1); }

inline OptionalTensor nonzero_static(const Tensor& self, SymInt size, int64_t fill_value) {
  return positions(self, size, fill_value);
}

}  // namespace torchmask::routes
