#include "visit.cuh"

namespace torchmask::cuda {
namespace {

struct FlatPosition {
  int64_t* positions;

  __device__ Outputs<int64_t> output(int64_t, int64_t prefix_count) const {
    return {positions + prefix_count, 1};
  }
  __device__ auto from(int64_t, int64_t first) const {
    return [first](int offset) { return first + offset; };
  }
};

// Each dim gets its own warps, so that a warp writes to one column of the result and can align its
// stores.
template <class Position>
struct Coordinates {
  int64_t* coordinates;
  int64_t row_stride, dim_stride;
  // volumes[d] is the product of the sizes from dim d on.
  Divider volumes[job::Positions::kMaxDims + 1];

  explicit Coordinates(const job::Positions& job)
      : coordinates(job.output), row_stride(job.row_stride), dim_stride(job.dim_stride) {
    volumes[job.dims] = Divider(1);
    for (int d = job.dims - 1; d >= 0; --d) {
      volumes[d] = Divider(volumes[d + 1].value() * job.shape[d].value());
    }
  }

  __device__ Outputs<int64_t> output(int64_t d, int64_t prefix_count) const {
    return {coordinates + d * dim_stride + prefix_count * row_stride, static_cast<int>(row_stride)};
  }
  __device__ auto from(int64_t d, int64_t first) const {
    return [first, outer = volumes[d], inner = volumes[d + 1]](int offset) {
      return inner.divide(outer.divide(Position(first + offset)).remainder).quotient;
    };
  }
};

}  // namespace

template <>
void run(const job::Positions& job, const Queue& queue) {
  const auto write = [&](const auto& visitor) {
    visit(visitor, job.mask, job.dims, job.size, queue);
  };
  if (job.dims == 1) return write(FlatPosition{job.output});
  job.mask.numel <= INT32_MAX ? write(Coordinates<uint32_t>(job))
                              : write(Coordinates<int64_t>(job));
}

}  // namespace torchmask::cuda
