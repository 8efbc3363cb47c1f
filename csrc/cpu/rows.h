#pragma once

#include "run.h"

namespace torchmask::cpu {

// Calls body(j, row) for the indices in [begin, end), which are of type Index. For aligned indices
// it counts its way along, where Indices::row divides.
template <class Index, class Body>
void for_each_row(const Indices& given, int64_t begin, int64_t end, const Body& body) {
  const Indices indices = given;  // The compiler can see that `body` leaves a copy alone.
  const auto* index = static_cast<const Index*>(indices.data);
  if (!indices.aligned) {
    for (int64_t j = begin; j < end; ++j) body(j, indices.resolve(index[j]));
    return;
  }
  const int64_t step = indices.step.value();
  for (int64_t j = begin; j < end;) {
    const auto [a, within] = indices.per_batch.divide(j);
    const int64_t origin = a * indices.axis.value() * step;
    int64_t b = indices.step.divide(within).remainder;
    for (const int64_t stop = lesser(end, j - within + indices.per_batch.value()); j < stop; ++j) {
      const int64_t position = indices.resolve(index[j]);
      body(j, position == kNoRow ? kNoRow : origin + position * step + b);
      b = b + 1 == step ? 0 : b + 1;
    }
  }
}

}  // namespace torchmask::cpu
