#pragma once

#include "index.h"

namespace torchmask {

// The members in the order of a `sort` of this many groups, with the memory that holds them.
class Order {
 public:
  Order(const Tensor& sort, int64_t size);

  Integers members;  // Null if the sort is undefined, or has none.

 private:
  Tensor sort_;
};

// Members sorted into `size` groups: a job's Segments, with the memory that holds them.
class Grouping {
 public:
  // From ids and their sort, or from ids alone, which it then sorts unless they are sorted. In that
  // case its time and memory are linear in the members, however many groups there are.
  Grouping(const Backend& backend, const Tensor& ids, const Tensor& sort, int64_t size,
           bool is_sorted = false);

  // From ids that rise strictly, up to any that are kNoRow.
  static Grouping of_distinct(const Tensor& ids, int64_t size);

  Segments segments;
  int64_t longest;  // No group has more members.

 private:
  Grouping() = default;

  Tensor ids_, sort_;
};

}  // namespace torchmask
