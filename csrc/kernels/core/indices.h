// What an index means on an axis, under each of take's modes.
#pragma once

#include <cassert>
#include <cmath>

#include "arithmetic.h"

namespace torchmask {

enum class IndexMode { kRaise, kClip, kWrap, kFill, kRaiseIfNegative, kRaiseUnlessNoRow };

enum class IndexType { kInt32, kInt64, kUInt64, kDouble };

// Host memory in which a kernel records an index that was out of range, for the host to raise.
struct IndexFault {
  int64_t raised;
  int64_t index;
};

constexpr int64_t kNoRow = -1;

// A list of int32 or of int64, for rows and positions that need no check. A null one is 0, 1, 2...
struct Integers {
  void* data = nullptr;
  bool wide = false;

  TM_INLINE int64_t operator[](int64_t i) const {
    return !data ? i : wide ? static_cast<int64_t*>(data)[i] : static_cast<int32_t*>(data)[i];
  }

  TM_INLINE void set(int64_t i, int64_t value) const {
    if (wide) {
      static_cast<int64_t*>(data)[i] = value;
    } else {
      static_cast<int32_t*>(data)[i] = value;
    }
  }
};

// Indices name rows on one axis. Aligned ones, as in torch.gather, have the shape [a, m, b] and
// name rows of an [a, axis, b] block: each supplies the middle coordinate, and its own place the
// other two.
struct Indices {
  const void* data;  // Contiguous.
  IndexType type;
  int64_t count;
  IndexMode mode;
  Divider axis;       // The length of the indexed axis. It is 0 only under kFill.
  IndexFault* fault;  // If null, a bad index ends in a device assertion.

  int64_t rows = axis.value();  // Of the whole block.
  bool aligned = false;
  Divider per_batch{}, step{};  // m * b, and b.
  bool is_checked = false;      // By another job, so this one lets a bad index pass.

  // The position on the axis that an index selects under `mode`, or kNoRow.
  TM_INLINE int64_t resolve(int64_t index) const {
    const int64_t n = axis.value();
    if (static_cast<uint64_t>(index) < static_cast<uint64_t>(n)) return index;
    if (mode == IndexMode::kFill) return kNoRow;
    if (mode == IndexMode::kClip) return index < 0 ? 0 : n - 1;
    if (mode == IndexMode::kWrap) {
      // ~index is -index - 1, and unlike -index it cannot overflow.
      const int64_t remainder = axis.divide(index < 0 ? ~index : index).remainder;
      return index < 0 ? n - 1 - remainder : remainder;
    }
    if (mode == IndexMode::kRaise && index < 0 && index >= -n) return index + n;
    if (mode == IndexMode::kRaiseUnlessNoRow && index == kNoRow) return kNoRow;
    return report(index);
  }

  // The row that the j-th of aligned indices would select if it were 0.
  TM_INLINE int64_t origin(int64_t j) const {
    const auto [a, within] = per_batch.divide(j);
    return a * axis.value() * step.value() + step.divide(within).remainder;
  }

  // The row that the j-th index selects. Hot loops read int32 and int64 indices directly instead.
  TM_INLINE int64_t row(int64_t j) const { return row(j, position(j)); }

  TM_INLINE int64_t row(int64_t j, int64_t found) const {
    return aligned && found != kNoRow ? origin(j) + found * step.value() : found;
  }

 private:
  TM_INLINE int64_t position(int64_t j) const {
    switch (type) {
      case IndexType::kInt32:
        return resolve(static_cast<const int32_t*>(data)[j]);
      case IndexType::kInt64:
        return resolve(static_cast<const int64_t*>(data)[j]);
      case IndexType::kUInt64:
        return resolve_unsigned(static_cast<const uint64_t*>(data)[j]);
      default:
        return resolve_floating(static_cast<const double*>(data)[j]);
    }
  }

  TM_INLINE int64_t resolve_unsigned(uint64_t index) const {
    if (mode == IndexMode::kWrap) return index % axis.value();
    if (index <= INT64_MAX) return resolve(index);
    return mode == IndexMode::kClip || mode == IndexMode::kFill ? resolve(INT64_MAX)
                                                                : report(index);
  }

  TM_INLINE int64_t resolve_floating(double index) const {
    if (index != index) return resolve(0);
    if (fabs(index) < 0x1p63) return resolve(static_cast<int64_t>(index));
    if (mode == IndexMode::kWrap && fabs(index) < HUGE_VAL) {
      return resolve(static_cast<int64_t>(fmod(index, static_cast<double>(axis.value()))));
    }
    return resolve(index < 0 ? INT64_MIN : INT64_MAX);
  }

  TM_INLINE int64_t report(int64_t index) const {
    assert((fault || is_checked) && "torchmask: an index is out of range");
    if (fault) {
#ifdef __CUDA_ARCH__
      *fault = {1, index};
#else
      __atomic_store_n(&fault->raised, 1, __ATOMIC_RELAXED);
      __atomic_store_n(&fault->index, index, __ATOMIC_RELAXED);
#endif
    }
    return kNoRow;
  }
};

}  // namespace torchmask
