// embedding's max_norm, which changes the table outside autograd.
#include "../support/autograd.h"
#include "../support/in_place.h"
#include "primitives.h"

namespace torchmask {
namespace {

// No two of the ids name one row.
void run_limit(const Tensor& table, const Tensor& given_ids, double limit, double order) {
  if (table.is_meta() || table.numel() == 0 || given_ids.numel() == 0) return;
  const Tensor ids = given_ids.contiguous();
  const int parts = table.is_complex() ? 2 : 1;
  const job::LimitNorms job{real_of(c10::toRealValueType(table.scalar_type())),
                            table.is_complex(),
                            table.data_ptr(),
                            table.size(1),
                            table.stride(0) * parts,
                            table.stride(1) * parts,
                            ids.numel(),
                            integers_of(ids),
                            limit,
                            order};
  Backend(table.device()).run(&job);
}

Tensor limited_kernel(const Tensor& table, const Tensor& ids, double limit, double order) {
  Tensor output = allocate(table.sym_sizes(), table.options());
  if (!output.is_meta()) run_limit(output.copy_(table), ids, limit, order);
  return output;
}

const Operator<decltype(limited_kernel)> limited("_limit_norms");

// `rows` have been checked: each is a row of the table, or kNoRow.
template <bool kInPlace>
Tensor limit_norms(const Tensor& table, const Tensor& rows, double max_norm, double norm_type) {
  const char* op = "embedding";
  if (surely_equal(rows.sym_numel(), 0)) return kInPlace ? table : table.clone();
  TM_CHECK(table.is_complex() || (table.is_floating_point() && table.element_size() > 1), op,
           ": max_norm needs a floating-point weight of 16 bits or more, but it has dtype ",
           table.scalar_type());
  const SymInt length = table.sym_size(0);
  Tensor ids = last_ids(rows, length, kResolved, id_dtype(rows.sym_numel(), length), false, op);
  if (!kInPlace) return limited(table, ids, max_norm, norm_type);
  if (!prepare_to_write(op, table, {&ids}))
    return table.copy_(limited(table, ids, max_norm, norm_type));
  mark_changed(table);
  run_limit(table, ids, max_norm, norm_type);
  return table;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_limit_norms(Tensor table, Tensor ids, float limit, float order) -> Tensor",
                   limited_kernel);
  define_writers<limit_norms<false>, limit_norms<true>>(
      library, "limit_norms", "Tensor rows, float max_norm, float norm_type");
}

}  // namespace torchmask
