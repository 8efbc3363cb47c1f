// The CPU back end's entry point, and the thread pool that it asks of its host.
#pragma once

#include <functional>

#include "../core/jobs.h"
#include "tuning.h"

namespace torchmask::cpu {

template <class Job>
void run(const Job& job);

// Splits [0, n) over threads, in ranges of `grain` or more. The host supplies torch's pool.
void parallel_for(int64_t n, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

constexpr int64_t grain_for(int64_t bytes_per_item) {
  return greater<int64_t>(1, tuning::kGrainBytes / greater<int64_t>(1, bytes_per_item));
}

}  // namespace torchmask::cpu
