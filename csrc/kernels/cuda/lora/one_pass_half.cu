// A file for each type, so that the two compile side by side.
#include "one_pass.cuh"

namespace torchmask::cuda {

template bool try_one_pass<Half>(const job::DropoutProduct&, const Queue&);

}  // namespace torchmask::cuda
