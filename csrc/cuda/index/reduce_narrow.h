#pragma once

#include "../run.h"

namespace torchmask::cuda {

// Writes the groups that have members, or the nodes, of a job whose tree has a wide fan-out.
void reduce_narrow_rows(const job::Reduce& job, const Queue& queue);

}  // namespace torchmask::cuda
