// The operands of SpMM and SDDMM as real tensors, and the jobs that consume them.
#pragma once

#include "plan.h"

namespace torchmask {

// The dtype in which kernels reduce this one: itself, unless they lack it.
ScalarType reduced_as(ScalarType dtype);
// Of sums, and so of weights. It is real for a complex dtype.
ScalarType accumulator_of(ScalarType dtype);

// The mean of int64 terms, whose sum may overflow. `sum` reduces one limb of the terms, and of the
// optional base, at a time, and long division joins the results.
Tensor mean_by_limbs(const Tensor& terms, const Tensor& base, int64_t members,
                     c10::function_ref<Tensor(const Tensor& terms, const Tensor& base)> sum);

// One end of each edge. If `ids` is undefined, member j has row j. The sort is optional.
struct Ends {
  Tensor ids, sort;
};

// As job::Message. `by_member` holds the weights of ties, or the bits, or else the left rows.
struct Message {
  message::Kind kind = message::kWeighted;
  Tensor by_group, by_source, by_member;
  double negative_slope = 0;
  bool is_reversed = false;  // The weights of ties go with the group, and not with the source.
};

// Each member is an edge from a source row to a group. The adjoint of a sum over edges is the sum
// over the reversed ones.
struct Edges {
  Ends groups, sources;
  Message message;

  Edges reversed() const;
  // The same, with all lists in the narrowest dtype that holds this many members, and rows or
  // columns. The kernels need one width, and are faster on int32.
  Edges narrowed(int64_t members, int64_t rows) const;
};

// A job::Terms, with the memory that it points to. Rows are seen as [outer, any, inner], and
// weights are [members, heads].
class Terms {
 public:
  Terms(ScalarType dtype, int64_t outer, int64_t inner, const Tensor& values,
        const Edges& edges = {}, const Tensor& weights = {}, int64_t heads = 1);

  // Lists the sources and the weights in the order of the plan, if that is faster than looking each
  // up beside its row.
  void sort_lists(const Backend& backend, SegmentPlan& plan);

  // In each of these, `output` is contiguous and not empty.

  // `base` is optional, and may be the output. An output of another dtype gets accumulators.
  void spmm(const Backend& backend, const SegmentPlan& plan, Reduction reduction,
            const Tensor& base, bool includes_base, const Tensor& output) const;

  // The part that the jobs with a result for each member share. The edges' sorts, if they have
  // any, are of this many groups and sources.
  job::EachMember each_member(int64_t members, int64_t groups, int64_t sources,
                              const Tensor& output);

  job::Rows hold_rows(const Tensor& tensor);

 private:
  job::Message hold_message(const Message& given);
  job::Weights hold_weights(const Tensor& weights);
  Integers hold_integers(const Tensor& list);
  void spmm_as_given(const Backend& backend, const SegmentPlan& plan, Reduction reduction,
                     Tensor base, bool includes_base, const Tensor& output) const;

  ScalarType given_, dtype_;
  int64_t inner_;  // In elements of the dtype. The job's counts real numbers.
  Ends groups_, sources_;
  Tensor weights_;
  std::optional<SortParts> sort_;
  c10::SmallVector<Tensor, 8> held_;
  job::Terms job_;
};

}  // namespace torchmask
