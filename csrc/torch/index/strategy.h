// Which way a scatter reduces. The choice is a pure function of the call's sizes and of the device.
#pragma once

#include "primitives.h"

namespace torchmask {

enum class Strategy {
  kUnsorted,     // Member by member: in order on the CPU, and by atomics on a GPU.
  kSorted,       // A sort, and then SpMM.
  kThroughCopy,  // In place, where neither can write just the rows that are named.
  kByLimbs,      // For a mean of int64.
};

struct ScatterProblem {
  ScalarType dtype;
  Scattering how;
  Axis table;
  int64_t members;
  bool in_place, is_contiguous, has_sort;

  // The dtype of the table that terms are reduced into, if there is no sort.
  ScalarType wide_dtype() const;
};

Strategy choose_strategy(const ScatterProblem& problem, bool on_gpu);

// Whether the rows are surely so narrow that sorting their indices costs more than reducing them.
bool are_narrow(ScalarType dtype, const SymInt& row_elements);

}  // namespace torchmask
