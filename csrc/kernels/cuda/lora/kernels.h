// The kernels behind job::DropoutProduct.
#pragma once

#include "../run.h"

namespace torchmask::cuda {

// For 16-bit operands and an even rank: every output in one pass. Does nothing, and returns false,
// for any other job.
template <class Type>
bool try_one_pass(const job::DropoutProduct& job, const Queue& queue);

// For any job: one pass an output, on TF32 tensor cores. w must be contiguous and of `job.type`.
void compute_y_tf32(const job::DropoutProduct& job, const Queue& queue);
void compute_x_tf32(const job::DropoutProduct& job, const Queue& queue);
void compute_w_tf32(const job::DropoutProduct& job, const Queue& queue);

// Blocks that share a sum each write a part of it, so that the order of the additions is fixed.
struct PartialSums {
  float* parts = nullptr;  // `count` contiguous copies of the output, or null if there is none.
  int64_t count = 0;
};

// Adds up the parts of y_out and of w_out, and writes those outputs, in one launch.
void finish_sums(const job::DropoutProduct& job, PartialSums y, PartialSums w, const Queue& queue);

}  // namespace torchmask::cuda
