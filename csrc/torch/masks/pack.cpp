// Making packed masks, and reading counts from them.
#include "../support/indices.h"
#include "primitives.h"

namespace torchmask {

const decltype(pack) pack("_pack");
const decltype(pack_exclusive) pack_exclusive("_pack_exclusive");
const decltype(count_before) count_before("_count_before");

namespace {

// All bits but the signs of floats, since -0.0 is zero.
uint64_t significant_bits(ScalarType dtype) {
  switch (dtype) {
    case at::kFloat4_e2m1fn_x2:
      return 0x7777777777777777;
    case at::kFloat8_e4m3fn:
    case at::kFloat8_e5m2:
      return 0x7f7f7f7f7f7f7f7f;
    case at::kHalf:
    case at::kBFloat16:
    case at::kComplexHalf:
      return 0x7fff7fff7fff7fff;
    case at::kFloat:
    case at::kComplexFloat:
      return 0x7fffffff7fffffff;
    case at::kDouble:
    case at::kComplexDouble:
      return 0x7fffffffffffffff;
    default:  // In the fnuz types, the sign bit alone is NaN.
      return ~uint64_t{0};
  }
}

Tensor allocate_packed(int64_t masks, Shape shape, const Tensor& model) {
  const c10::InferenceMode off(false);  // A PackedMask may outlive the mode, and then be saved.
  return allocate(PackedMask::buffer_size(product(shape)) * masks,
                  model.options().dtype(at::kLong));
}

Tensor pack_kernel(const Tensor& mask, OptionalShape packed_shape, Shape shape) {
  Tensor packed = allocate_packed(1, shape, mask);
  if (packed.is_meta()) return packed;
  // This type has no zero: its all-zero bits are 2^-127.
  const Tensor source =
      mask.scalar_type() == at::kFloat8_e8m0fnu ? mask.new_ones({}, at::kBool) : mask;
  const MaskView view = mask_view(source, packed_shape, concrete(shape));
  const job::Pack job{&view, 1, packed_view(packed, product(shape).expect_int())};
  Backend(packed.device()).run(&job);
  return packed;
}

Tensor pack_exclusive_kernel(TensorList masks, Shape shape) {
  Tensor packed = allocate_packed(masks.size(), shape, masks[0]);
  if (packed.is_meta()) return packed;
  std::vector<MaskView> views;
  for (const Tensor& mask : masks) {
    const OptionalShape packed_shape = is_packed(mask) ? OptionalShape(shape) : std::nullopt;
    views.push_back(mask_view(mask, packed_shape, concrete(shape)));
  }
  const job::Pack job{views.data(), static_cast<int64_t>(views.size()),
                      packed_view(packed, product(shape).expect_int())};
  Backend(packed.device()).run(&job);
  return packed;
}

Tensor count_before_kernel(const Tensor& packed, SymInt numel, const Tensor& positions) {
  Tensor prefix_counts = allocate(positions.sym_sizes(), packed.options());
  if (prefix_counts.is_meta() || prefix_counts.numel() == 0) return prefix_counts;
  const Backend backend(prefix_counts.device());
  const CheckedIndices checked(backend, positions, numel.expect_int() + 1, {},
                               IndexMode::kRaiseIfNegative, /*check=*/false);
  const job::CountBefore job{packed_view(packed, numel.expect_int()), checked.indices,
                             prefix_counts.data_ptr<int64_t>()};
  backend.run(&job);
  const auto bad = checked.find_bad_index();
  TM_CHECK_INDEX(!bad, "count_before: positions must lie in [0, ", numel, "], but one is ", *bad);
  return prefix_counts;
}

}  // namespace

PackedMask packed_view(const Tensor& packed, int64_t numel, int64_t k) {
  const int64_t size = PackedMask::buffer_size(numel);
  TORCH_INTERNAL_ASSERT(packed.is_contiguous() && packed.numel() >= (k + 1) * size);
  return {const_cast<int64_t*>(static_cast<const int64_t*>(packed.const_data_ptr())) + k * size,
          numel};
}

MaskView mask_view(const Tensor& mask, OptionalShape packed_shape, at::IntArrayRef shape,
                   at::IntArrayRef order) {
  const at::IntArrayRef sizes = packed_shape ? concrete(*packed_shape) : mask.sizes();
  at::DimVector strides(shape.size(), 0);
  int64_t numel = 1;
  for (int64_t d = sizes.size() - 1, k = shape.size() - 1; d >= 0; numel *= sizes[d--], --k) {
    if (sizes[d] != 1) strides[k] = packed_shape ? numel : mask.stride(d);
  }
  const Layout layout = layout_of(shape, strides, order);
  if (packed_shape) return {{packed_view(mask, numel).words(), layout}};
  return {{const_cast<void*>(mask.const_data_ptr()), layout},
          static_cast<int>(mask.element_size()),
          significant_bits(mask.scalar_type())};
}

int64_t wait_for_count(const Tensor& packed, c10::function_ref<void()> meanwhile) {
  return Backend(packed.device())
      .read_counts(static_cast<const int64_t*>(packed.const_data_ptr()), 0, 1, meanwhile)[0];
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  define_primitive(library, "_pack(Tensor mask, SymInt[]? packed_shape, SymInt[] shape) -> Tensor",
                   pack_kernel);
  define_primitive(library, "_pack_exclusive(Tensor[] masks, SymInt[] shape) -> Tensor",
                   pack_exclusive_kernel);
  define_primitive(library,
                   "_count_before(Tensor packed, SymInt numel, Tensor positions) -> Tensor",
                   count_before_kernel);
}

}  // namespace torchmask
