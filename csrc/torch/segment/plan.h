// Sorting members into groups.
//
// A `sort` is the tensor in which a Groups keeps that work, in the dtype of its ids: size + 1
// offsets and then, unless the ids were in order already, the members in order and their ids.
#pragma once

#include "../support/indices.h"

namespace torchmask {

// These two return ids and their sort.
extern const Operator<std::tuple<Tensor, Tensor>(const Tensor& index, SymInt size, ScalarType dtype,
                                                 bool check)>
    group_by_ids;
extern const Operator<std::tuple<Tensor, Tensor>(const Tensor& offsets, SymInt members,
                                                 ScalarType dtype, bool check, std::string_view op)>
    group_by_offsets;

// Fills `sort`, which has room for `offsets` offsets: all of them, or none. If it has room for no
// more, the ids are sorted already.
void sort_into(const Backend& backend, const Tensor& ids, int64_t size, const Tensor& sort,
               int64_t offsets);

// Raises unless a Groups of this size can be an index into this many rows.
void check_covers(const char* op, const SymInt& size, const SymInt& rows);

// The parts of a sort of this many groups, with the memory that holds them. A part is null if the
// sort lacks it, or is undefined.
class SortParts {
 public:
  SortParts(const Tensor& sort, int64_t size);

  Integers offsets, order, keys;

 private:
  Tensor sort_;
};

// Members sorted into `size` groups: a job's Segments, with the memory that holds them.
class SegmentPlan {
 public:
  // From ids and their sort, or from ids alone, which it then sorts unless they are sorted. In that
  // case its time and memory are linear in the members, however many groups there are.
  SegmentPlan(const Backend& backend, const Tensor& ids, const Tensor& sort, int64_t size,
              bool is_sorted = false);

  // From ids that rise strictly, up to any that are kNoRow.
  static SegmentPlan of_distinct(const Tensor& ids, int64_t size);

  // Whether a list with one number for each member is better read from a sorted copy. On a GPU a
  // long one is: the rows that stream through the cache would evict it between two lookups.
  bool gains_from_sorting(const Backend& backend, const Tensor& list) const;
  Tensor sorted(const Backend& backend, const Tensor& list) const;

  Segments segments;
  int64_t longest;  // No group has more members.

 private:
  SegmentPlan() = default;

  Tensor ids_, sort_;
};

}  // namespace torchmask
