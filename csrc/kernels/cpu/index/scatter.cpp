// A scatter that takes its terms in the order of the indices. Threads share only work that cannot
// collide, and no result depends on their number.
#include <vector>

#include "../simd/fold.h"
#include "pairs.h"

namespace torchmask::cpu {
namespace {

using generic::Vector;

// Folds N adjacent members into as many elements of the table.
template <class Type, bool kSums, int N, class F = typename Type::F>
__attribute__((always_inline)) inline void fold(bool is_max, const typename Type::T* members,
                                                F* table) {
  const Vector<F, N> term = Type::template load<N>(members), old = generic::load_as<F, N>(table);
  Vector<F, N> result;
  if constexpr (kSums) {
    result = old + term;
  } else {
    result = (term != term) | (is_max ? term > old : term < old) ? term : old;
  }
  memcpy(table, &result, sizeof result);
}

template <class Type, bool kSums, class T = typename Type::T, class F = typename Type::F>
struct Folder {
  const T* members;
  F* table;
  bool is_max;

  void one(const T& member, F& element) const {
    const F term = Type::widen(member);
    if constexpr (kSums) {
      element += term;
    } else if (__builtin_expect(term != term, false)) {
      element = term;
    } else {
      // With NaN tested apart, this is a max or min instruction. `extreme` would branch on the
      // data.
      element = is_max ? (term > element ? term : element) : (term < element ? term : element);
    }
  }
  void row(const T* members, F* elements, int64_t n) const {
    constexpr int N = 16 / sizeof(F);
    int64_t k = 0;
    for (; k + N <= n; k += N) fold<Type, kSums, N>(is_max, members + k, elements + k);
    for (; k < n; ++k) one(members[k], elements[k]);
  }
  static void none(const T&) {}
};

template <class Type, bool kSums>
void fold_range(const Pairs& pairs, int64_t begin, int64_t end, bool is_max,
                typename Type::F* table) {
  for_each_pair(
      pairs, begin, end,
      Folder<Type, kSums>{static_cast<const typename Type::T*>(pairs.members), table, is_max});
}

// A long list of terms for a small, dense table is cut into parts, each with sums of its own.
template <class Type, class F = typename Type::F>
void sum_in_parts(const Pairs& pairs, int64_t parts, int64_t numel) {
  F* table = static_cast<F*>(pairs.table);
  static constexpr F kNothing = -F{0};  // Adding -0.0 changes nothing.
  std::vector<F> sums((parts - 1) * numel, kNothing);
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; ++k) {
      fold_range<Type, true>(pairs, pairs.numel * k / parts, pairs.numel * (k + 1) / parts, false,
                             k == 0 ? table : &sums[(k - 1) * numel]);
    }
  });
  parallel_for(numel, grain_for(parts * sizeof(F)), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      F added = kNothing;
      for (int64_t k = 0; k < parts - 1; ++k) added += sums[k * numel + i];
      // An element that got no term is not ours to write. A branch on that would be mispredicted.
      F unused = 0;
      F* targets[] = {&unused, table + i};
      *targets[memcmp(&added, &kNothing, sizeof(F)) != 0] += added;
    }
  });
}

// Calls `body` with pieces of the pairs, which are cut along one of the table's own dims.
void share_out(const Pairs& pairs, int member_size, int element_size,
               const std::function<void(const Pairs&)>& body) {
  int best = 0;
  int64_t best_grain = 0, most_pieces = 1;
  for (int d = pairs.ndim - 1; d >= 0 && most_pieces < tuning::kEnoughPieces; --d) {
    const int64_t size = pairs.sizes[d].value(), stride = pairs.strides[d].table;
    if (stride == 0) continue;
    const int64_t grain = greater(ceil_div(tuning::kUnsharedBytes, stride * element_size),
                                  grain_for(pairs.numel / size * 2 * element_size));
    if (size / grain > most_pieces) best = d, best_grain = grain, most_pieces = size / grain;
  }
  if (most_pieces == 1) return body(pairs);
  parallel_for(pairs.sizes[best].value(), best_grain, [&](int64_t begin, int64_t end) {
    Offsets<> first;
    first.advance(begin, pairs.strides[best]);
    Pairs piece = pairs;
    piece.numel = pairs.numel / pairs.sizes[best].value() * (end - begin);
    piece.sizes[best] = Divider(end - begin);
    piece.indices.data = static_cast<const char*>(pairs.indices.data) +
                         first.index * (pairs.indices.type == IndexType::kInt64 ? 8 : 4);
    piece.indices.count -= first.index;
    piece.members = static_cast<char*>(pairs.members) + first.member * member_size;
    piece.table = static_cast<char*>(pairs.table) + first.table * element_size;
    body(piece);
  });
}

template <class Type, bool kSums, class F = typename Type::F>
void fold_all(const job::Scatter& job) {
  const Pairs& pairs = job.pairs;
  if constexpr (kSums) {
    int64_t columns = 1;
    for (int d = 0; d < pairs.ndim; ++d)
      columns *= pairs.strides[d].table ? pairs.sizes[d].value() : 1;
    const int64_t numel = columns * pairs.indices.axis.value();
    // The number of parts stays a power of two, so that most thread counts divide it.
    int64_t parts = tuning::kAdditionParts;
    while (parts > pairs.numel / greater(4 * numel, grain_for(2 * sizeof(F)))) parts /= 2;
    const bool is_dense = pairs.last_offsets().table + 1 == numel;
    if (parts > 1 && columns < tuning::kAdditionParts && is_dense)
      return sum_in_parts<Type>(pairs, parts, numel);
  }
  share_out(pairs, sizeof(typename Type::T), sizeof(F), [&](const Pairs& piece) {
    fold_range<Type, kSums>(piece, 0, piece.numel, job.reduction == Reduction::kMax,
                            static_cast<F*>(piece.table));
  });
}

// Sums of integers wrap around, so their type is unsigned.
template <class Type, class Summed = Type>
void fold_as(const job::Scatter& job) {
  is_sum(job.reduction) ? fold_all<Summed, true>(job) : fold_all<Type, false>(job);
}

}  // namespace

template <>
void run(const job::Scatter& job) {
  using namespace generic;
  switch (job.type) {
    case Number::kHalf:
      return fold_as<Half>(job);
    case Number::kBFloat16:
      return fold_as<BFloat16>(job);
    case Number::kFloat:
      return fold_as<Plain<float>>(job);
    case Number::kDouble:
      return fold_as<Plain<double>>(job);
    case Number::kInt32:
      return fold_as<Plain<int32_t>, Plain<uint32_t>>(job);
    default:
      return fold_as<Plain<int64_t>, Plain<uint64_t>>(job);
  }
}

}  // namespace torchmask::cpu
