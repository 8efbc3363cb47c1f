#pragma once

#include "../element.h"
#include "../layout.h"
#include "../random_stream.h"

namespace torchmask::job {

// Which random numbers a dropout uses. Element i uses random number `first + positions(i)`.
struct Draws {
  SeededRule rule;
  Layout positions;
  int64_t first;
};

// output = (input + bias) * (kept ? scale : 0) + (kept ? shift_kept : shift_dropped) + residual.
// The bias and the residual have the output's type. The types are equal, or one is float and the
// other a 16-bit one.
struct Dropout {
  int64_t numel;
  Draws draws;
  Number input_type, output_type;
  View input, bias, residual, output;
  double scale, shift_kept, shift_dropped;
};

}  // namespace torchmask::job
