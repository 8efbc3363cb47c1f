// Software prefetch. An address may be invalid, since a prefetch never faults.
//
// These must be inlined early. GCC takes a function that only prefetches for one without effect,
// and drops its calls.
#pragma once

#include "tuning.h"

namespace torchmask::cpu {

constexpr int kCacheLine = 64;

// In integers, since the sum may lie outside every object.
__attribute__((always_inline)) inline void prefetch(const void* base, uint64_t offset) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

// For a loop that reads or writes kCount elements at `p`, and then the next. The processor's own
// prefetcher alone keeps too few lines in flight for a core to reach the bandwidth of a copy.
template <int kCount = 1, class T>
__attribute__((always_inline)) inline void stream_ahead(const T* p) {
  for (unsigned byte = 0; byte < kCount * sizeof(T); byte += kCacheLine) {
    prefetch(p, tuning::kStreamBytesAhead + byte);
  }
}

}  // namespace torchmask::cpu
