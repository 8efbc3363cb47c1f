// How the threads of a team share a row, and what they make of a member's row.
#pragma once

#include "../support/floats.cuh"

namespace torchmask::cuda {

// A thread's columns: kPieces pieces of N elements, `step` pieces apart, so that a team's accesses
// coalesce. N fills a 16-byte vector if the rows are made of aligned ones, and is 1 otherwise.
template <int N, int kPieces>
class Columns {
 public:
  static constexpr int kCount = N * kPieces;

  // Zeros where nothing was loaded.
  template <class Type>
  struct Elements {
    Vec<BitsOf<Type>, N> pieces[kPieces];

    __device__ typename Type::F operator[](int e) const {
      return Type::widen(pieces[e / N].get(e % N));
    }
  };

  __device__ Columns(int64_t first, int64_t step, int64_t pieces_in_row)
      : first_(first * N), step_(step * N) {
#pragma unroll
    for (int p = 0; p < kPieces; ++p) valid_ += first + p * step < pieces_in_row;
  }

  template <class Type>
  __device__ Elements<Type> load(const void* data, int64_t start, bool exists = true) const {
    Elements<Type> elements;
    const auto* from = static_cast<const BitsOf<Type>*>(data) + start + first_;
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      if (exists && p < valid_)
        elements.pieces[p] = Vec<BitsOf<Type>, N>::load_aligned(from + p * step_);
    }
    return elements;
  }

  template <class Type>
  __device__ void store(void* data, int64_t start, const Elements<Type>& elements) const {
    auto* to = static_cast<BitsOf<Type>*>(data) + start + first_;
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      if (p < valid_) elements.pieces[p].store_aligned(to + p * step_);
    }
  }

  template <class Type>
  __device__ static Elements<Type> round(const typename Type::F (&values)[kCount]) {
    Elements<Type> elements;
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      typename Type::F piece[N];
#pragma unroll
      for (int e = 0; e < N; ++e) piece[e] = values[p * N + e];
      elements.pieces[p] = narrow<Type>(piece);
    }
    return elements;
  }

 private:
  int64_t first_, step_;
  int valid_ = 0;
};

// Calls `body` with a Type and its N, as an integral_constant. Only the types that are worth the
// time to compile get vectors.
template <class Body>
void with_pieces(const job::Terms& terms, const job::Rows& also_read, const void* base,
                 const void* output, const Body& body) {
  const int size = size_of(terms.type);
  uint64_t all =
      reinterpret_cast<uintptr_t>(base) | reinterpret_cast<uintptr_t>(output) | terms.inner * size;
  for (const job::Rows& rows :
       {terms.values, terms.gate.by_group, terms.gate.by_source, also_read}) {
    all |= reinterpret_cast<uintptr_t>(rows.data) | (rows.outer_stride | rows.row_stride) * size;
  }
  with_number(terms.type, [&](auto type) {
    using Type = decltype(type);
    if constexpr (std::is_same_v<typename Type::F, float>) {
      if (all % 16 == 0) return body(type, std::integral_constant<int, kPerVector<BitsOf<Type>>>{});
    }
    body(type, std::integral_constant<int, 1>{});
  });
}

// Whether a gate passes an element. `weight` is the member's among the gate's weights.
template <class Type, class F>
__device__ bool passes(const job::Gate& gate, F by_group, F by_source, F weight) {
  const F term[1] = {(gate.result_is_by_group ? by_source : by_group) * weight};
  return attains(Type::widen(narrow<Type>(term).get(0)),
                 gate.result_is_by_group ? by_group : by_source);
}

}  // namespace torchmask::cuda
