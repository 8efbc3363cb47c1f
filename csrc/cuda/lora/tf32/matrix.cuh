// A warp's loads and stores of a row-major matrix, in runs of eight elements.
#pragma once

#include "../../support/floats.cuh"
#include "mma.cuh"

namespace torchmask::cuda {

constexpr int kRun = 8;
constexpr int kProductWarps = 8;  // The most that a block has.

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

// Outside the matrix, loads give zeros and stores do nothing. Where runs are not aligned, adjacent
// lanes move adjacent elements, and trade them for runs through shared memory.
template <class Type>
class Matrix {
  using T = BitsOf<Type>;

 public:
  Matrix(const void* data, int64_t rows, int64_t columns, int64_t stride)
      : data_(Operand<T>(data).data),
        rows_(rows),
        columns_(columns),
        stride_(stride),
        aligned_(Operand<T>(data).is_aligned() && columns % kRun == 0) {}

  __device__ bool exists() const { return data_; }

  // K slabs, each below the last.
  template <int kHeight, int K>
  __device__ void load(int64_t top, int64_t left, RunOf<Type> (&runs)[K]) const {
    using S = Slab<kHeight>;
    const int height = overlap(top, K * kHeight, rows_), width = overlap(left, S::kWidth, columns_);
    if (aligned_) {
      const T* p = data_ + (top + S::row()) * stride_ + left + S::column();
      const int rows = S::column() < width ? height - S::row() : 0;
#pragma unroll
      for (int k = 0; k < K; ++k, p += kHeight * stride_) {
        runs[k] = k * kHeight < rows ? RunOf<Type>::load_aligned(p) : RunOf<Type>{};
      }
      return;
    }

    constexpr int kBatch = lesser(K, 4), kAcross = S::kWidth / kWarp;
    const T* p = data_ + top * stride_ + left + lane();
#pragma unroll
    for (int first = 0; first < K; first += kBatch) {
      T loaded[kBatch * kRun];
#pragma unroll
      for (int n = 0; n < kBatch * kRun; ++n) {
        const int row = first * kHeight + n / kAcross, column = n % kAcross * kWarp;
        loaded[n] = row < height && column + lane() < width ? p[column] : 0;
        if (n % kAcross == kAcross - 1) p += stride_;
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
#pragma unroll
        for (int n = 0; n < kRun; ++n) stage()[n * kWarp + lane()] = loaded[k * kRun + n];
        __syncwarp();  // Lanes read elements that others staged.
        runs[first + k] = RunOf<Type>::load_aligned(stage() + S::row() * S::kWidth + S::column());
        __syncwarp();  // The next slab overwrites them.
      }
    }
  }

  template <int kHeight>
  __device__ void store(int64_t top, int64_t left, const RunOf<Type>& run) const {
    using S = Slab<kHeight>;
    const int height = overlap(top, kHeight, rows_), width = overlap(left, S::kWidth, columns_);
    if (aligned_) {
      T* p = data_ + (top + S::row()) * stride_ + left + S::column();
      if (S::row() < height && S::column() < width) run.store_aligned(p);
      return;
    }

    constexpr int kAcross = S::kWidth / kWarp;
    run.store_aligned(stage() + S::row() * S::kWidth + S::column());
    __syncwarp();  // Lanes store elements that others staged.
    T* p = data_ + top * stride_ + left + lane();
#pragma unroll
    for (int n = 0; n < kRun; ++n) {
      const int row = n / kAcross, column = n % kAcross * kWarp;
      if (row < height && column + lane() < width) p[column] = stage()[n * kWarp + lane()];
      if (n % kAcross == kAcross - 1) p += stride_;
    }
    __syncwarp();  // The next slab overwrites them.
  }

 private:
  __device__ static T* stage() {
    __shared__ uint4 stages[kProductWarps][kWarp * kRun / kPerVector<T>];
    return reinterpret_cast<T*>(stages[warp()]);
  }

  T* data_;
  int64_t rows_, columns_, stride_;
  bool aligned_;
};

}  // namespace torchmask::cuda
