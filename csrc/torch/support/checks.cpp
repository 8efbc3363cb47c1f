#include "checks.h"

namespace torchmask {

void check_dense(const char* op, const char* name, const Tensor& tensor) {
  TM_CHECK(tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(), op,
           ": ", name, " must be a dense, unquantised tensor, but got ",
           tensor.is_nested()      ? "a nested one"
           : tensor.is_quantized() ? "a quantised one"
                                   : c10::str("one of layout ", tensor.layout()));
  TM_CHECK(tensor.is_cpu() || tensor.is_cuda() || tensor.is_meta(), op, ": ", name,
           " must be on the CPU or a CUDA device, but is on ", tensor.device());
}

void check_real(const char* op, const char* name, const Tensor& tensor) {
  check_dense(op, name, tensor);
  const ScalarType dtype = tensor.scalar_type();
  TM_CHECK(
      dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat || dtype == at::kDouble,
      op, ": ", name, " must be float16, bfloat16, float32 or float64, but has dtype ", dtype);
}

void check_same_device(const char* op, const char* name, const Tensor& tensor,
                       const Tensor& input) {
  check_dense(op, name, tensor);
  TM_CHECK(tensor.device() == input.device(), op, ": ", name, " must be on ", input.device(),
           " with the data, but is on ", tensor.device());
}

void check_sizes(const char* op, const char* name, Shape sizes) {
  const auto shown = [&] { return sizes.size() == 1 ? c10::str(sizes[0]) : c10::str(sizes); };
  double elements = 1;
  for (const SymInt& size : sizes) {
    TM_SYM_CHECK(size.sym_ge(0), op, ": ", name, " must not be negative, but is ", shown());
    elements *= std::max<int64_t>(1, size.maybe_as_int().value_or(1));
  }
  TM_CHECK(elements <= 0x1p48, op, ": ", name, " is too large: ", shown(),
           " is more than the limit of 2^48 elements");
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  // With no schema it counts as having side effects, so TorchScript does not remove it.
  library.def("_check_traced_size", [](const Tensor& size, int64_t traced, const std::string& op) {
    TM_CHECK(size.item<int64_t>() == traced, op, " was traced with a size of ", traced,
             ", which is now ", size.item<int64_t>(),
             ". torch.jit.trace fixes such sizes; torch.export can leave them open.");
  });
}

}  // namespace torchmask
