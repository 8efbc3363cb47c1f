#pragma once

#include "../run.h"

namespace torchmask::cuda {

// Writes the groups that have members, or the blocks, of a job whose tree has a wide fan-out.
void spmm_narrow(const job::Spmm& job, const Queue& queue);

}  // namespace torchmask::cuda
