#include "seed.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/randint.h>

#include "../support/autograd.h"
#include "../support/backend.h"
#include "../support/checks.h"

namespace torchmask {

Tensor seed_for(const Tensor& input, const OptionalTensor& given,
                const OptionalGenerator& generator) {
  Tensor seed;
  if (given) {
    check_dense("dropout", "seed", *given);
    TM_CHECK(!given->is_meta() || input.is_meta(),
             "dropout: seed is on the meta device, and so has no value");
    seed = *given;
  } else {
    const bool foreign = generator && generator->device().type() != input.device().type();
    if (input.is_cuda() && has_real_data(input)) {
      const Backend backend(input.device());
      const bool capturing = backend.gpu()->is_capturing();
      TM_CHECK(!(capturing && foreign),
               "dropout: generator must be a CUDA one during graph "
               "capture, or every replay would repeat one mask");
      // A checkpoint needs the seed on one device in both runs, and only one of them may be under
      // a dispatch mode, which must see the draw.
      if (!capturing && !foreign && !has_saved_tensor_hooks()) {
        seed = at::detail::empty_cpu({}, at::kLong);
        *seed.data_ptr<int64_t>() = backend.gpu()->draw_seed(generator);
        return seed;
      }
    }
    const auto options =
        at::dtype(at::kLong).device(foreign ? generator->device() : input.device());
    seed = generator ? at::randint(INT64_MIN, INT64_MAX, {}, generator, options)
                     : at::randint(INT64_MIN, INT64_MAX, {}, options);
  }
  if (seed.dim() > 0) seed = seed.reshape({});
  return seed.is_cpu() || seed.device() == input.device() ? seed : seed.to(input.device());
}

}  // namespace torchmask
