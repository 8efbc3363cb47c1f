#include "primitives.h"

namespace torchmask {

Tensor prepare_index(const char* op, const char* name, const Tensor& index, const Tensor& data,
                     bool may_float) {
  check_dense(op, name, index);
  const ScalarType dtype = index.scalar_type();
  const bool floating = at::isFloatingType(dtype);
  TORCH_CHECK(at::isIntegralType(dtype, /*includeBool=*/false) || (floating && may_float), op, ": ",
              name, " must have an integer dtype", may_float ? " or a floating one" : "",
              ", but has ", dtype);
  const bool upload = index.is_cpu() && !data.is_cpu();
  if (!upload) check_same_device(op, name, index, data);
  const ScalarType wanted = floating                                    ? at::kDouble
                            : dtype == at::kInt || dtype == at::kUInt64 ? dtype
                                                                        : at::kLong;
  if (dtype == wanted && !floating && !upload) return index;
  return convert(index.detach(), data.options().dtype(wanted));
}

CheckedIndices::CheckedIndices(const Backend& backend, const Tensor& index, int64_t length,
                               IndexMode mode, bool check)
    : backend_(backend), index_(index.contiguous()) {
  const ScalarType dtype = index.scalar_type();
  const IndexType type = dtype == at::kInt      ? IndexType::kInt32
                         : dtype == at::kLong   ? IndexType::kInt64
                         : dtype == at::kUInt64 ? IndexType::kUInt64
                                                : IndexType::kDouble;
  indices = {index_.const_data_ptr(), type, index_.numel(), mode, Divider(length), nullptr};
  if ((mode == IndexMode::kRaise || mode == IndexMode::kRaiseIfNegative) && backend.raises(check)) {
    mailbox_ = backend.mailbox(sizeof(IndexFault) / sizeof(int64_t));
    indices.fault = new (mailbox_.data_ptr()) IndexFault{};
  }
}

std::optional<std::string> CheckedIndices::find_bad_index(
    c10::function_ref<void()> meanwhile) const {
  if (!indices.fault || !backend_.read_counts(&indices.fault->raised, 0, 1, meanwhile)[0])
    return {};
  const int64_t index = indices.fault->index;
  return indices.type == IndexType::kUInt64 ? std::to_string(static_cast<uint64_t>(index))
                                            : std::to_string(index);
}

}  // namespace torchmask
