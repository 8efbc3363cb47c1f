#pragma once

#include "../run.h"

namespace torchmask::cuda {

// How many rows of a flat input a block should stage, or 0 where staging is no gain.
int rows_to_stage(const job::Gather& job);

void gather_staged(const job::Gather& job, int rows, const Queue& queue);

}  // namespace torchmask::cuda
