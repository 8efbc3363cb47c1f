#pragma once

#include <numeric>

#include "route.h"

namespace torchmask::routes {

inline bool can_drop(const Tensor& input) {
  constexpr c10::DispatchKeySet kTransforms(
      {Key::FuncTorchGradWrapper, Key::FuncTorchBatched, Key::Functionalize});
  return is_plain(input, kTransforms) && input.is_floating_point() && input.numel() > 0;
}

enum DropoutKind { kElements = 0, kChannels = 1, kAlpha = 2, kInPlace = 4 };

template <int kKind>
OptionalTensor dropout(const Tensor& input, double p, bool train) {
  if (!train || !(p > 0 && p <= 1) || !can_drop(input) || (kKind & kChannels && input.dim() < 2) ||
      is_being_traced() || !routes_dropout()) {
    return {};
  }
  std::vector<int64_t> shared(kKind & kChannels ? input.dim() - 2 : 0);
  std::iota(shared.begin(), shared.end(), 2);
  if (!(kKind & kInPlace)) return call("dropout", input, p, shared, bool(kKind & kAlpha));
  call("dropout_", input, p, shared, bool(kKind & kAlpha), kNone, kNone);
  return input;
}

}  // namespace torchmask::routes
