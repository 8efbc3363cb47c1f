#include "indices.h"

namespace torchmask {

const decltype(to_ids) to_ids("_to_ids");

namespace {

Tensor to_ids_kernel(const Tensor& index, Shape block, OptionalDim along, int64_t mode,
                     ScalarType dtype, bool check, std::string_view op) {
  if (index.is_meta()) return allocate(index.sym_numel(), index.options().dtype(dtype));
  const Backend backend(index.device());
  const CheckedIndices checked(backend, index, concrete(block), along, IndexMode(mode), check);
  checked.check_not_empty(op);
  Tensor ids = checked.to_ids(dtype);
  checked.raise_if_bad(op);
  return ids;
}

}  // namespace

Tensor resolve(const Tensor& index, const SymInt& length, int64_t mode, bool check,
               std::string_view op) {
  return to_ids(index, length, {}, mode, at::kLong, check, op).view_symint(index.sym_sizes());
}

Tensor prepare_index(const char* op, const char* name, const Tensor& index, const Tensor& data,
                     bool may_float) {
  check_dense(op, name, index);
  const ScalarType dtype = index.scalar_type();
  const bool floating = at::isFloatingType(dtype);
  TM_CHECK(at::isIntegralType(dtype, /*includeBool=*/false) || (floating && may_float), op, ": ",
           name, " must have an integer dtype", may_float ? " or a floating one" : "", ", but has ",
           dtype);
  const bool upload = index.is_cpu() && !data.is_cpu();
  if (!upload) check_same_device(op, name, index, data);
  const ScalarType wanted = floating                                    ? at::kDouble
                            : dtype == at::kInt || dtype == at::kUInt64 ? dtype
                                                                        : at::kLong;
  if (dtype == wanted && !floating && !upload) return index;
  return convert(index.detach(), data.options().dtype(wanted));
}

Lookup::Lookup(const char* op, const char* name, const Tensor& given, const Tensor& data,
               const SymInt& length, IndexMode given_mode, bool check)
    : index(prepare_index(op, name, given, data,
                          given_mode == IndexMode::kClip || given_mode == IndexMode::kWrap)),
      mode(static_cast<int64_t>(given_mode)) {
  if (index.scalar_type() == at::kInt || index.scalar_type() == at::kLong) return;
  index = resolve(index, length, mode, check, op);
  mode = kResolved;
}

int64_t wrap_dim(const char* op, const Tensor& input, int64_t dim) {
  const int64_t dims = greater<int64_t>(1, input.dim());
  TM_CHECK_INDEX(dim >= -dims && dim < dims, op, ": dim must lie in [", -dims, ", ", dims,
                 ") for an input of shape ", input.sym_sizes(), ", but is ", dim);
  return dim < 0 ? dim + dims : dim;
}

Integers integers_of(const Tensor& tensor, int64_t first) {
  if (!tensor.defined()) return {};
  TORCH_INTERNAL_ASSERT(tensor.is_contiguous());
  return {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())) +
              first * tensor.element_size(),
          tensor.scalar_type() == at::kLong};
}

void copy_rows_by(const Backend& backend, const Tensor& table, const Axis& axis,
                  const Indices& indices, const Tensor& output, const Constant& fill) {
  const View source = view_of(table);
  Widening wide(table.element_size(), axis.inner);
  wide.allow_for(source);
  const job::Gather job{wide.element_size(), axis.outer, wide.inner(),     indices,
                        wide(source),        {{}, fill}, output.data_ptr()};
  backend.run(&job);
}

CheckedIndices::CheckedIndices(const Backend& backend, const Tensor& index, at::IntArrayRef block,
                               OptionalDim along, IndexMode mode, bool check)
    : backend_(backend), index_(index.contiguous()) {
  const ScalarType dtype = index.scalar_type();
  const IndexType type = dtype == at::kInt      ? IndexType::kInt32
                         : dtype == at::kLong   ? IndexType::kInt64
                         : dtype == at::kUInt64 ? IndexType::kUInt64
                                                : IndexType::kDouble;
  const Axis axis(block, along.value_or(0), along ? 1 : block.size());
  indices = {index_.const_data_ptr(), type, index_.numel(), mode, Divider(axis.length), nullptr};
  if (along) {
    indices.rows = axis.outer * axis.length * axis.inner;
    indices.aligned = true;
    indices.per_batch = Divider(index.size(*along) * axis.inner);
    indices.step = Divider(axis.inner);
  }
  const bool may_be_bad =
      mode != IndexMode::kClip && mode != IndexMode::kWrap && mode != IndexMode::kFill;
  if (may_be_bad && indices.count > 0 && backend.raises(check)) {
    mailbox_ = backend.mailbox(sizeof(IndexFault));
    indices.fault = new (mailbox_.get()) IndexFault{};
  }
}

std::optional<std::string> CheckedIndices::find_bad_index(
    c10::function_ref<void()> meanwhile) const {
  if (indices.fault && !std::exchange(has_waited_, true)) {
    backend_.wait(meanwhile);
  } else if (meanwhile) {
    meanwhile();
  }
  if (!indices.fault || !indices.fault->raised) return {};
  const int64_t index = indices.fault->index;
  return indices.type == IndexType::kUInt64 ? std::to_string(static_cast<uint64_t>(index))
                                            : std::to_string(index);
}

void CheckedIndices::raise_if_bad(std::string_view op, c10::function_ref<void()> meanwhile) const {
  const auto bad = find_bad_index(meanwhile);
  TM_CHECK_INDEX(!bad || indices.mode != IndexMode::kRaiseUnlessNoRow, op, ": id ", *bad,
                 " is neither -1 nor one of ", indices.axis.value(), " groups");
  TM_CHECK_INDEX(!bad, op, ": index ", *bad, " is out of range for an axis of length ",
                 indices.axis.value());
}

void CheckedIndices::check_all(std::string_view op, c10::function_ref<void()> meanwhile) const {
  const job::Resolve job{indices, {}};
  if (indices.count > 0) backend_.run(&job);
  raise_if_bad(op, meanwhile);
}

void CheckedIndices::check_not_empty(std::string_view op) const {
  TM_CHECK_INDEX(indices.count == 0 || indices.rows > 0 || indices.mode == IndexMode::kFill, op,
                 ": cannot take from an empty axis");
}

Indices CheckedIndices::unreported() const {
  Indices quiet = indices;
  quiet.is_checked = indices.fault;
  quiet.fault = nullptr;
  return quiet;
}

bool CheckedIndices::are_known_sorted(const Tensor& ids) const {
  if (!backend_.gpu() || !indices.fault || ids.numel() < cuda::tuning::kLongSort) return false;
  // A sort puts kNoRow last, so ids that start with it are not in order.
  const Tensor falls = ids.slice(0, 1).lt(ids.slice(0, 0, -1)).any().logical_or(ids[0].eq(kNoRow));
  find_bad_index();
  return !falls.item<bool>();
}

Tensor CheckedIndices::to_ids(ScalarType dtype) const {
  Tensor ids = allocate(SymInt(indices.count), index_.options().dtype(dtype));
  const job::Resolve job{indices, integers_of(ids)};
  if (indices.count > 0) backend_.run(&job);
  return ids;
}

ScalarType id_dtype(const SymInt& members, const SymInt& size) {
  const auto fits = [](const SymInt& n) {
    return TORCH_STATICALLY_KNOWN_TRUE(n.sym_lt(INT32_MAX));
  };
  return fits(members) && fits(size) ? at::kInt : at::kLong;
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library,
                   "_to_ids(Tensor index, SymInt[] block, int? along, int mode, ScalarType dtype, "
                   "bool check, str op) -> Tensor",
                   to_ids_kernel);
}

}  // namespace torchmask
