// A warp's loads and stores of a row-major matrix, in runs of eight elements.
#pragma once

#include "../../support/floats.cuh"
#include "mma.cuh"

namespace torchmask::cuda {

constexpr int kRun = 8;

template <class Type>
using RunOf = Vec<BitsOf<Type>, kRun>;

// One run for each lane, in the two arrangements that suit the tensor cores.
template <int kHeight>
struct Slab {
  static_assert(kHeight == 4 || kHeight == 8);
  static constexpr int kWidth = kWarp * kRun / kHeight;

  __device__ static int row() { return kHeight == 8 ? lane_group() : lane_in_group(); }
  __device__ static int column() { return (kHeight == 8 ? lane_in_group() : lane_group()) * kRun; }
};

// Its rows are made of aligned runs. Outside it, loads give zeros and stores do nothing.
template <class Type>
class Matrix {
 public:
  Matrix(const void* data, int64_t rows, int64_t columns, int64_t stride)
      : data_(Operand<BitsOf<Type>>(data).data), rows_(rows), columns_(columns), stride_(stride) {}

  __device__ bool exists() const { return data_; }

  // K slabs, each below the last.
  template <int kHeight, int K>
  __device__ void load(int64_t top, int64_t left, RunOf<Type> (&runs)[K]) const {
    using S = Slab<kHeight>;
    const int height = overlap(top, K * kHeight, rows_), width = overlap(left, S::kWidth, columns_);
    const auto* p = data_ + (top + S::row()) * stride_ + left + S::column();
    const int rows = S::column() < width ? height - S::row() : 0;
#pragma unroll
    for (int k = 0; k < K; ++k, p += kHeight * stride_)
      runs[k] = k * kHeight < rows ? RunOf<Type>::load_aligned(p) : RunOf<Type>{};
  }

  template <int kHeight>
  __device__ void store(int64_t top, int64_t left, const RunOf<Type>& run) const {
    const int64_t row = top + Slab<kHeight>::row(), column = left + Slab<kHeight>::column();
    if (row < rows_ && column < columns_) run.store_aligned(data_ + row * stride_ + column);
  }

 private:
  BitsOf<Type>* data_;
  int64_t rows_, columns_, stride_;
};

}  // namespace torchmask::cuda
