#pragma once

#include <ATen/core/Generator.h>

#include "../support/operator.h"

namespace torchmask {

using OptionalGenerator = std::optional<at::Generator>;

// The `given` seed or a fresh one, as a 0-dim int64 tensor on the CPU or with the input.
//
// Primitives are pure. All of their randomness comes from this one randint, which the compiler,
// checkpointing, vmap and CUDA graphs each know how to treat.
Tensor seed_for(const Tensor& input, const OptionalTensor& given,
                const OptionalGenerator& generator);

}  // namespace torchmask
