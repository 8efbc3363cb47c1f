// How adjacent threads, a team, share the columns of a row, and how they find a member's rows.
#pragma once

#include "../support/floats.cuh"

namespace torchmask::cuda {

// A thread's columns: kPieces pieces of N elements, `step` pieces apart, so that a team's accesses
// coalesce. N fills 16 or 8 bytes if the heads are made of such aligned pieces, and is 1 otherwise.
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

  __device__ Columns(int64_t first, int64_t step, int64_t end)
      : first_(first * N), step_(step * N) {
#pragma unroll
    for (int p = 0; p < kPieces; ++p) valid_ += first + p * step < end;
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
  uint64_t all = reinterpret_cast<uintptr_t>(base) | reinterpret_cast<uintptr_t>(output) |
                 terms.head_width() * size;
  for (const job::Rows& rows :
       {terms.values, terms.slopes.by_group, terms.slopes.by_source, also_read}) {
    all |= reinterpret_cast<uintptr_t>(rows.data) | (rows.outer_stride | rows.row_stride) * size;
  }
  with_number(terms.type, [&](auto type) {
    using Type = decltype(type);
    if constexpr (std::is_same_v<typename Type::F, float>) {
      if (all % 16 == 0) return body(type, std::integral_constant<int, kPerVector<BitsOf<Type>>>{});
    }
    if constexpr (sizeof(BitsOf<Type>) == 2) {
      if (all % 8 == 0) return body(type, std::integral_constant<int, 4>{});
    }
    body(type, std::integral_constant<int, 1>{});
  });
}

// An entry of a list that is known to exist, and to hold Ids.
template <class Id>
__device__ Id entry(const Integers& list, Id i) {
  return static_cast<const Id*>(list.data)[i];
}

template <class Id, int kBatch>
__device__ void look_up(const Integers& list, Id (&positions)[kBatch]) {
  if (!list.data) return;
#pragma unroll
  for (Id& position : positions) position = entry(list, position);
}

// The rows at one end of these members, which lie at these positions of the job's order.
template <class Id, int kBatch>
__device__ void find_ends(const job::Ends& ends, const Id (&positions)[kBatch],
                          const Id (&members)[kBatch], Id (&rows)[kBatch]) {
  if (ends.are_sorted) {  // A branch, so that these loads need not wait for the members.
#pragma unroll
    for (int u = 0; u < kBatch; ++u) rows[u] = entry(ends.rows, positions[u]);
    return;
  }
#pragma unroll
  for (int u = 0; u < kBatch; ++u) rows[u] = members[u];
  look_up(ends.rows, rows);
}

template <class F, class Id, int kBatch>
__device__ void read_weights(const job::Weights& given, const Id (&members)[kBatch], int64_t head,
                             F (&weights)[kBatch]) {
#pragma unroll
  for (F& weight : weights) weight = 1;
  if (!given.data) return;
#pragma unroll
  for (int u = 0; u < kBatch; ++u) weights[u] = given.of<F>(members[u], head);
}

template <class Type, class F>
__device__ F sloped(const job::Slopes& slopes, F term, F of_group, F of_source, F of_member) {
  return slopes.times(term, of_group, of_source, of_member, [](F product) {
    const F alone[1] = {product};
    return Type::widen(narrow<Type>(alone).get(0));
  });
}

}  // namespace torchmask::cuda
