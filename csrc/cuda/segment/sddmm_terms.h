#pragma once

#include "../run.h"

namespace torchmask::cuda {

// Runs a job of the form kTerms.
void write_terms(const job::Sddmm& job, const Queue& queue);

}  // namespace torchmask::cuda
