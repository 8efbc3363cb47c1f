// Loads and stores of N elements at any place, stride and alignment: in one wide access where
// those allow, and else element by element.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "launch.cuh"

namespace torchmask::cuda {

template <class T>
constexpr int kPerVector = 16 / sizeof(T);

// N elements, held as 32-bit words. An array of narrow elements would be unpacked right after its
// load, so the thread would wait for each load before it issued the next.
template <class T, int N = kPerVector<T>>
struct Vec {
  static constexpr int kBytes = N * sizeof(T);
  static constexpr int kWords = (kBytes + 3) / 4;
  static constexpr int kAlignment = kBytes < 16 ? kBytes : 16;

  uint32_t words[kWords] = {};

  __device__ static Vec all(T value) {
    Vec vec;
#pragma unroll
    for (int e = 0; e < N; ++e) vec.set(e, value);
    return vec;
  }

  // `e` must be known at compile time, here and in `set`, or the words leave the registers.
  __device__ T get(int e) const {
    if constexpr (sizeof(T) == 16) {
      return {pair(4 * e), pair(4 * e + 2)};
    } else if constexpr (sizeof(T) == 8) {
      return pair(2 * e);
    } else {
      return words[e * sizeof(T) / 4] >> (e * sizeof(T) % 4 * 8);
    }
  }

  __device__ void set(int e, T value) {
    if constexpr (sizeof(T) == 16) {
      set_pair(4 * e, value.low);
      set_pair(4 * e + 2, value.high);
    } else if constexpr (sizeof(T) == 8) {
      set_pair(2 * e, value);
    } else {
      const int shift = e * sizeof(T) % 4 * 8;
      uint32_t& word = words[e * sizeof(T) / 4];
      word = (word & ~(low_bits(8 * sizeof(T)) << shift)) | uint32_t{value} << shift;
    }
  }

  __device__ static bool is_aligned(const T* p) {
    return reinterpret_cast<uintptr_t>(p) % kAlignment == 0;
  }

  __device__ static Vec load_aligned(const T* p) {
    Vec vec;
    if constexpr (kBytes >= 16) {
#pragma unroll
      for (int w = 0; w < kWords; w += 4) {
        const uint4 v = reinterpret_cast<const uint4*>(p)[w / 4];
        vec.words[w] = v.x, vec.words[w + 1] = v.y, vec.words[w + 2] = v.z, vec.words[w + 3] = v.w;
      }
    } else if constexpr (kBytes == 8) {
      vec.set_pair(0, *reinterpret_cast<const uint64_t*>(p));
    } else {
      vec.words[0] = *reinterpret_cast<const Narrow*>(p);
    }
    return vec;
  }

  __device__ void store_aligned(T* p) const {
    if constexpr (kBytes >= 16) {
      // As one number: nvcc takes a uint4 apart, and often leaves it as four stores.
#pragma unroll
      for (int w = 0; w < kWords; w += 4) {
        reinterpret_cast<__uint128_t*>(p)[w / 4] = __uint128_t{pair(w + 2)} << 64 | pair(w);
      }
    } else if constexpr (kBytes == 8) {
      *reinterpret_cast<uint64_t*>(p) = pair(0);
    } else {
      *reinterpret_cast<Narrow*>(p) = words[0];
    }
  }

 private:
  using Narrow =
      std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>;

  __device__ uint64_t pair(int w) const { return words[w] | uint64_t{words[w + 1]} << 32; }
  __device__ void set_pair(int w, uint64_t value) { words[w] = value, words[w + 1] = value >> 32; }
};

// Passed in place of the count of valid elements when a vector is known to be complete, aligned and
// contiguous. It selects overloads with no checks, for kernels that are bound by instructions.
struct Whole {};

// For a vector that spans several runs. Its code is long, so each kernel has only one copy.
template <class T, int N>
__device__ __noinline__ Vec<T, N> load_across_runs(const T* data, const Layout& layout, int64_t i,
                                                   int valid) {
  T elements[N] = {};  // Apart, so that no load waits for another.
  Run run{};
#pragma unroll
  for (int e = 0; e < N; ++e, run.offset += run.stride, --run.length) {
    if (e >= valid) break;
    if (run.length == 0) run = layout.run(i + e);
    elements[e] = data[run.offset];
  }
  Vec<T, N> vec;
#pragma unroll
  for (int e = 0; e < N; ++e) vec.set(e, elements[e]);
  return vec;
}

// A typed View. Map is Layout for any strides, or Flat for contiguous memory.
template <class T, class Map = Flat>
struct Operand {
  T* data;
  Map map;

  explicit Operand(const View& view) : data(static_cast<T*>(view.data)), map(view.layout) {}
  __host__ __device__ explicit Operand(const void* start, const Map& map = {})
      : data(static_cast<T*>(const_cast<void*>(start))), map(map) {}

  __device__ T& operator[](int64_t i) const { return data[map.offset(i)]; }

  __host__ __device__ bool is_aligned() const {
    return reinterpret_cast<uintptr_t>(data) % 16 == 0;
  }

  template <int N = kPerVector<T>>
  __device__ Vec<T, N> load(int64_t i, Whole) const {
    return Vec<T, N>::load_aligned(data + i);
  }

  template <int N>
  __device__ void store(int64_t i, Whole, const Vec<T, N>& vec) const {
    vec.store_aligned(data + i);
  }

  // Elements [i, i + valid), and zeros after them.
  template <int N = kPerVector<T>>
  __device__ Vec<T, N> load(int64_t i, int valid) const {
    Vec<T, N> vec;
    if (valid == 0) return vec;
    if constexpr (N == 1) return Vec<T, N>::load_aligned(&(*this)[i]);
    const Run run = map.run(i);
    const T* p = data + run.offset;
    if (is_one_access<N>(run, valid)) return Vec<T, N>::load_aligned(p);
    if (run.length >= valid) {
#pragma unroll
      for (int e = 0; e < N; ++e) vec.set(e, e < valid ? p[e * run.stride] : T{});
      return vec;
    }
    if constexpr (!std::is_same_v<std::decay_t<Map>, Flat>)
      vec = load_across_runs<T, N>(data, map, i, valid);
    return vec;
  }

  // The elements must lie in one run.
  template <int N>
  __device__ void store(int64_t i, int valid, const Vec<T, N>& vec) const {
    if (valid == 0) return;
    if constexpr (N == 1) return vec.store_aligned(&(*this)[i]);
    const Run run = map.run(i);
    T* p = data + run.offset;
    if (is_one_access<N>(run, valid)) return vec.store_aligned(p);
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if (e < valid) p[e * run.stride] = vec.get(e);
    }
  }

 private:
  template <int N>
  __device__ bool is_one_access(const Run& run, int valid) const {
    return valid == N && run.stride == 1 && run.length >= N &&
           Vec<T, N>::is_aligned(data + run.offset);
  }
};

template <class T>
struct Tag {
  using type = T;
};

// Calls `body` with Tag<Flat> or Tag<Layout>.
template <class Body>
void with_map(bool flat, const Body& body) {
  flat ? body(Tag<Flat>{}) : body(Tag<Layout>{});
}

// Views that were left out count as flat.
template <class... Views>
bool all_flat(const Views&... views) {
  return (views.layout.is_flat() && ...);
}

// Whether a kernel should take these views in vectors of n elements, and not one element a lane.
// A store must not span two runs, and a load that does so holds up its whole warp.
inline bool suit_vectors(int n, const View& output, std::initializer_list<const View*> inputs) {
  const auto run_length = [](const View& view) {
    return view.layout.ndim == 1 ? 0 : view.layout.sizes[0].value();
  };
  for (const View* input : inputs) {
    if (run_length(*input) % n != 0 && run_length(*input) < kWarp * n) return false;
  }
  return run_length(output) % n == 0;
}

// One bit for each element: whether it is nonzero, going by the `significant` bits.
template <class T, int N>
__device__ uint32_t truth_bits(const Vec<T, N>& vec, uint64_t significant) {
  uint32_t bits = 0;
  if constexpr (sizeof(T) == 1) {
#pragma unroll
    for (int w = 0; w < vec.kWords; ++w) {
      const uint32_t bytes = vec.words[w] & significant;
      const uint32_t tops = (((bytes & 0x7f7f7f7f) + 0x7f7f7f7f) | bytes) & 0x80808080;
      bits |= (tops * 0x204081) >> 28 << (4 * w);  // Gathers each byte's top bit.
    }
  } else {
#pragma unroll
    for (int e = 0; e < N; ++e) {
      if constexpr (sizeof(T) == 16) {
        bits |= uint32_t{((vec.get(e).low | vec.get(e).high) & significant) != 0} << e;
      } else {
        bits |= uint32_t{(vec.get(e) & static_cast<T>(significant)) != 0} << e;
      }
    }
  }
  return bits;
}

}  // namespace torchmask::cuda
