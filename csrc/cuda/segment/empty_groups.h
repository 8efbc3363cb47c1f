#pragma once

#include "../run.h"

namespace torchmask::cuda {

// Gives the groups that have no members their row of the base, or zeros. It may write the others
// too.
void write_empty_groups(const job::Spmm& job, const Queue& queue);

}  // namespace torchmask::cuda
