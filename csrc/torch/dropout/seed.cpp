#include "seed.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/randint.h>

#include "../support/autograd.h"
#include "../support/backend.h"
#include "../support/checks.h"

namespace torchmask {
namespace {

// The number that a one-element randint over all of int64 would draw on a GPU, without its launch.
int64_t draw_on_host(at::Generator generator) {
  const std::lock_guard<std::mutex> lock(generator.mutex());
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  const Philox random(generator.current_seed(), offset / 4, 0);
  const uint64_t bits = uint64_t{random.word[0]} << 32 | random.word[1];
  return bits % UINT64_MAX + static_cast<uint64_t>(INT64_MIN);
}

}  // namespace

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
      const bool capturing = backend.is_capturing();
      TM_CHECK(!(capturing && foreign),
               "dropout: generator must be a CUDA one during graph "
               "capture, or every replay would repeat one mask");
      // A checkpoint needs the seed on one device in both runs, and only one of them may be under
      // a dispatch mode, which must see the draw.
      if (!capturing && !foreign && !has_saved_tensor_hooks()) {
        seed = at::detail::empty_cpu({}, at::kLong);
        *seed.data_ptr<int64_t>() = draw_on_host(
            generator ? *generator : at::globalContext().defaultGenerator(input.device()));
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
