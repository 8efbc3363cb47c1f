// The terms of a reduction, as real tensors, and the jobs that consume them.
#pragma once

#include "grouping.h"

namespace torchmask {

// The dtype in which kernels reduce this one: itself, unless they lack it.
ScalarType reduced_as(ScalarType dtype);
// Of sums, and so of weights. It is real for a complex dtype.
ScalarType accumulator_of(ScalarType dtype);
// For a dtype that is reduced as itself. A complex number is two real ones.
Number number_of(ScalarType dtype);

// The mean of int64 terms, whose sum may overflow. `sum` reduces one limb of the terms, and of the
// optional base, at a time, and long division joins the results.
Tensor mean_by_limbs(const Tensor& terms, const Tensor& base, int64_t members,
                     c10::function_ref<Tensor(const Tensor& terms, const Tensor& base)> sum);

// As job::Gate. An undefined `by_group` passes everything.
struct Gate {
  Tensor by_group, by_source, weights;
  bool result_is_by_group = true;
};

// A job::Terms, with the memory that it points to. Tensors are seen as [outer, any, inner].
class Terms {
 public:
  Terms(ScalarType dtype, int64_t outer, int64_t inner, const Tensor& values,
        const Tensor& sources = {}, const Tensor& weights = {}, const Gate& gate = {});

  // Brings what each member has into the order of the grouping, which then needs none. Where rows
  // stream through the cache, that is faster than looking each up beside its row.
  void follow(const Backend& backend, Grouping& grouping);

  // In each of these, `output` is contiguous and not empty.

  // `base` is optional, and may be the output. An output of another dtype gets accumulators.
  void reduce(const Backend& backend, const Grouping& grouping, Reduction reduction,
              const Tensor& base, bool includes_base, const Tensor& output) const;

  // As job::ListTerms, with `factors` and `ids` optional.
  void list(const Backend& backend, int64_t members, Integers order, const Tensor& ids,
            const Tensor& factors, const Tensor& output);

 private:
  job::Rows hold_rows(const Tensor& tensor);
  job::Weights hold_weights(const Tensor& weights);
  Integers hold_integers(const Tensor& list);
  void reduce_as_given(const Backend& backend, const Grouping& grouping, Reduction reduction,
                       Tensor base, bool includes_base, const Tensor& output) const;

  ScalarType given_, dtype_;
  int64_t inner_;  // In elements of the dtype. The job's counts real numbers.
  c10::SmallVector<Tensor, 8> held_;
  job::Terms job_;
};

}  // namespace torchmask
