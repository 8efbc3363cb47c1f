// Two ways to share the columns of a row among `threads` threads, N to each.
#pragma once

#include "../support/vector.cuh"

namespace torchmask::cuda {

// For rows that are made of whole, aligned vectors.
template <int N>
class AdjacentColumns {
 public:
  template <class T>
  using Elements = Vec<T, N>;

  __device__ AdjacentColumns(int64_t thread, const Divider& /*threads*/, int64_t /*width*/)
      : first_(thread * N) {}

  template <class T>
  __device__ Elements<T> load(const T* row) const {
    return Vec<T, N>::load_aligned(row + first_);
  }

  template <class T>
  __device__ void store(T* row, const Vec<T, N>& vec) const {
    vec.store_aligned(row + first_);
  }

 private:
  int64_t first_;
};

// For rows of any width and alignment. Elements move one by one, so a thread's columns lie
// `threads` apart and a warp's accesses coalesce.
template <int N>
class SpreadColumns {
 public:
  // Each in its own register: packing them would make the thread wait for each load.
  template <class T>
  struct Elements {
    std::common_type_t<T, uint32_t> values[N] = {};

    __device__ T get(int e) const { return values[e]; }
  };

  __device__ SpreadColumns(int64_t thread, const Divider& threads, int64_t width)
      : first_(thread),
        step_(threads.value()),
        valid_(threads.divide(width - 1 - thread).quotient + 1) {}

  template <class T>
  __device__ Elements<T> load(const T* row) const {
    Elements<T> elements;
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (e < valid_) elements.values[e] = row[first_ + e * step_];
    }
    return elements;
  }

  template <class T>
  __device__ void store(T* row, const Vec<T, N>& vec) const {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (e < valid_) row[first_ + e * step_] = vec.get(e);
    }
  }

 private:
  int64_t first_, step_;
  int valid_;
};

}  // namespace torchmask::cuda
