#pragma once

#include "../run.h"

namespace torchmask::cuda {

// For a flat input and background, and rows of at least tuning::kWideRowBytes.
void gather_wide_rows(const job::Gather& job, const Queue& queue);

}  // namespace torchmask::cuda
