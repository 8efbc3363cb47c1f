// How adjacent threads, a team, share the columns of a row, and how they find a member's rows.
#pragma once

#include "../support/floats.cuh"

namespace torchmask::cuda {

// The commonest messages get kernels of their own, which hold fewer operands in registers, and so
// have more rows in flight. The others share this type, whose kernel reads the kind from the job.
struct AnyMessage {};

template <class Message>
constexpr bool kIsAny = std::is_same_v<Message, AnyMessage>;
template <class Message>
constexpr bool kIsWeighted = std::is_same_v<Message, message::Weighted>;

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

  // Bit e is that of its e-th column, in a row of a mask.
  __device__ uint32_t load_bits(const uint8_t* row) const {
    uint32_t bits = 0;
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      const uint64_t column = first_ + p * step_;
      if (p < valid_) bits |= (row[column / 8] >> column % 8 & low_bits(N)) << p * N;
    }
    return bits;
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
void with_pieces(const job::Terms& terms, const job::Rows& also_read, const void* output,
                 const Body& body) {
  const int size = size_of(terms.type);
  uint64_t all = reinterpret_cast<uintptr_t>(output) | terms.head_width() * size;
  for (const job::Rows& rows : {terms.values, terms.message.left, terms.message.right, also_read}) {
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

// The same for real types alone, and with the type of the job's lists too.
template <class Body>
void with_real_pieces(const job::Terms& terms, const job::Rows& also_read, const void* output,
                      bool has_wide_lists, const Body& body) {
  with_pieces(terms, also_read, output, [&](auto type, auto n) {
    if constexpr (std::is_floating_point_v<typename decltype(type)::F>) {
      has_wide_lists ? body(type, std::integral_constant<int, 1>{}, int64_t{})
                     : body(type, n, int32_t{});
    }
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

// Calls `body` with the job's message, with no branch if the kernel was compiled for it.
template <class Message, class Body>
__device__ void with_message(const job::Message& given, const Body& body) {
  if constexpr (kIsAny<Message>) {
    message::with_message(given.kind, body);
  } else {
    body(Message{});
  }
}

// A thread's columns of what one member's message reads, other than its value. The compiler drops
// the loads of those that the message leaves unused.
template <class Type, class Own, class Message>
class OtherOperands {
 public:
  using F = typename Type::F;
  using Elements = typename Own::template Elements<Type>;

  Elements left, right;

  // A member that has no group reads nothing.
  template <class Id>
  __device__ void load(const job::Terms& terms, const Own& columns, int64_t o, int64_t head,
                       Id member, Id group, Id source) {
    if (kIsWeighted<Message>) return;
    const job::Message& m = terms.message;
    const bool exists = group != kNoRow, has_source = exists && source != kNoRow;
    const auto row = [&](const job::Rows& rows, Id id, bool reads) {
      return columns.template load<Type>(rows.data, rows.start(o, std::make_unsigned_t<Id>(id)),
                                         reads && (!kIsAny<Message> || rows.data));
    };
    left = row(m.left, kIsAny<Message> && m.left_is_by_member ? member : group,
               m.compares() ? exists : has_source);
    right = row(m.right, source, has_source);
    if (!kIsAny<Message>) return;
    tie_weight_ = has_source ? m.tie_weights.of<F>(member, head) : F{1};
    bits_ = m.bits ? columns.load_bits(m.bits + member * terms.mask_bytes()) : 0;
  }

  // Column e of the term. `Actual` is what with_message gave.
  template <class Actual>
  __device__ F term(Actual, const job::Message& m, int e, F value) const {
    message::Operands<F> x{value, left[e], right[e], bool(bits_ >> e & 1), F(m.negative_slope)};
    constexpr bool kCompares =
        std::is_same_v<Actual, message::TieMask> || std::is_same_v<Actual, message::TieCount>;
    if constexpr (kIsAny<Message> && kCompares) {
      const F product[1] = {(m.weighs_left ? x.left : x.right) * tie_weight_};
      const F rounded = Type::widen(narrow<Type>(product).get(0));
      x.left = m.weighs_left ? rounded : x.left, x.right = m.weighs_left ? x.right : rounded;
    }
    return Actual::term(x);
  }

 private:
  F tie_weight_;
  uint32_t bits_ = 0;
};

}  // namespace torchmask::cuda
