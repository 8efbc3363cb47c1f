#include "plan.h"

namespace torchmask {

const decltype(group_by_ids) group_by_ids("_group_by_ids");
const decltype(group_by_offsets) group_by_offsets("_group_by_offsets");

namespace {

std::tuple<Tensor, Tensor> group_by_ids_kernel(const Tensor& index, SymInt size, ScalarType dtype,
                                               bool check) {
  const c10::InferenceMode off(false);  // A Groups may outlive the mode, and then be saved.
  const ScalarType narrowest = index.is_meta() ? dtype : id_dtype(index.numel(), size);
  const Tensor sort = allocate(size + 1 + 2 * index.sym_numel(), index.options().dtype(narrowest));
  if (sort.is_meta()) return {allocate(index.sym_numel(), sort.options()), sort};
  const Backend backend(index.device());
  const int64_t groups = size.expect_int();
  const CheckedIndices checked(backend, index, groups, {}, IndexMode::kRaiseUnlessNoRow, check);
  const Tensor ids = checked.to_ids(narrowest);
  checked.raise_if_bad("Groups", [&] { sort_into(backend, ids, groups, sort, groups + 1); });
  return dtype == narrowest ? std::tuple(ids, sort) : std::tuple(ids.to(dtype), sort.to(dtype));
}

// Finds the first fault on the host, since the speed of an error does not matter.
void raise_for_offsets(std::string_view op, const Tensor& given, int64_t members) {
  const Tensor host = given.cpu();
  const Integers offsets = integers_of(host);
  TM_CHECK(offsets[0] == 0, op, ": offsets[0] must be 0, but is ", offsets[0]);
  for (int64_t g = 1; g < host.numel(); ++g) {
    TM_CHECK(offsets[g] >= offsets[g - 1], op, ": offsets must not fall, but offsets[", g, "] is ",
             offsets[g], ", after ", offsets[g - 1]);
    TM_CHECK(offsets[g] <= members, op, ": offsets[", g, "] is ", offsets[g],
             ", past the end of the ", members, " members");
  }
}

std::tuple<Tensor, Tensor> group_by_offsets_kernel(const Tensor& offsets, SymInt members,
                                                   ScalarType dtype, bool check,
                                                   std::string_view op) {
  const c10::InferenceMode off(false);
  const auto options = offsets.options().dtype(dtype);
  const Tensor ids = allocate(members, options), sort = allocate(offsets.sym_numel(), options);
  if (sort.is_meta()) return {ids, sort};
  const Backend backend(offsets.device());
  const Tensor given = offsets.contiguous();
  const c10::DataPtr mailbox = backend.raises(check) ? backend.mailbox(8) : c10::DataPtr();
  int64_t* fault = mailbox ? new (mailbox.get()) int64_t{0} : nullptr;
  const job::FindIds job{ids.numel(),       sort.numel() - 1, integers_of(given),
                         integers_of(sort), integers_of(ids), fault};
  backend.run(&job);
  if (fault) backend.wait();
  if (fault && *fault) raise_for_offsets(op, given, job.members);
  return {ids, sort};
}

}  // namespace

void sort_into(const Backend& backend, const Tensor& ids, int64_t size, const Tensor& sort,
               int64_t offsets) {
  const int64_t members = ids.numel();
  job::FindOffsets find{members, size, integers_of(ids), integers_of(sort)};
  if (sort.numel() > offsets) {
    const job::Sort job{members, size, find.keys, integers_of(sort, offsets + members),
                        integers_of(sort, offsets)};
    backend.run(&job);
    find.keys = job.keys;
  }
  if (offsets > 0) backend.run(&find);
}

void check_covers(const char* op, const SymInt& size, const SymInt& rows) {
  TM_CHECK(equal(size, rows), op,
           ": a Groups that serves as an index must have a group for each of the ", rows,
           " rows that it reads from, but its size is ", size);
}

SortParts::SortParts(const Tensor& sort, int64_t size) {
  if (!sort.defined()) return;
  sort_ = sort.contiguous();
  offsets = integers_of(sort_);
  if (const int64_t members = (sort.numel() - (size + 1)) / 2; members > 0)
    order = integers_of(sort_, size + 1), keys = integers_of(sort_, size + 1 + members);
}

SegmentPlan::SegmentPlan(const Backend& backend, const Tensor& ids, const Tensor& sort,
                         int64_t size, bool is_sorted)
    : segments{ids.numel(), size}, longest(ids.numel()), ids_(ids.contiguous()) {
  // The CPU goes from group to group, and a GPU along the members.
  const int64_t members = ids.numel();
  const int64_t offsets = sort.defined() || (!backend.gpu() && size <= members) ? size + 1 : 0;
  sort_ = sort.defined() ? sort.contiguous()
                         : allocate(SymInt(offsets + (is_sorted ? 0 : 2 * members)), ids.options());
  if (!sort.defined()) sort_into(backend, ids_, size, sort_, offsets);
  const SortParts parts(sort_, offsets - 1);
  segments.order = parts.order;
  segments.keys = parts.keys.data ? parts.keys : integers_of(ids_);
  if (offsets > 0) segments.offsets = parts.offsets;
}

bool SegmentPlan::gains_from_sorting(const Backend& backend, const Tensor& list) const {
  return backend.gpu() && segments.order.data && list.defined() &&
         list.numel() == segments.members && list.is_contiguous() &&
         segments.members >= cuda::tuning::kUncachedMembers;
}

Tensor SegmentPlan::sorted(const Backend& backend, const Tensor& list) const {
  const Tensor output = allocate(list.sym_sizes(), list.options());
  const int64_t members = segments.members;
  const Indices indices{segments.order.data,
                        segments.order.wide ? IndexType::kInt64 : IndexType::kInt32,
                        members,
                        IndexMode::kFill,
                        Divider(members),
                        nullptr};
  copy_rows_by(backend, list, Axis({members}, 0, 1), indices, output);
  return output;
}

SegmentPlan SegmentPlan::of_distinct(const Tensor& ids, int64_t size) {
  SegmentPlan plan;
  plan.ids_ = ids;
  plan.segments = {ids.numel(), size, {}, integers_of(ids)};
  plan.longest = 1;
  return plan;
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_group_by_ids(Tensor index, SymInt size, ScalarType dtype, bool check) "
                   "-> (Tensor, Tensor)",
                   group_by_ids_kernel);
  define_primitive(
      library,
      "_group_by_offsets(Tensor offsets, SymInt members, ScalarType dtype, bool check, "
      "str op) -> (Tensor, Tensor)",
      group_by_offsets_kernel);
}

}  // namespace torchmask
