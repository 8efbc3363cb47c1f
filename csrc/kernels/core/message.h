// A message is what an edge sends to its group: a formula for one element of the edge's term.
//
// A maximum and a ReLU are piecewise linear. So their derivatives are sums too, of messages that
// multiply each value by a slope.
#pragma once

#include <cmath>

#include "arithmetic.h"

namespace torchmask::message {

// One element of each row that an edge reads. What a job leaves out is 0.
template <class F>
struct Operands {
  F value;           // weights[member, head] * values[source]
  F left, right;     // left[group] or left[member], and right[source]
  bool bit;          // bits[member]
  F negative_slope;  // Of a leaky ReLU.
};

#define TM_MESSAGE(Name, formula)                   \
  struct Name {                                     \
    template <class F>                              \
    TM_INLINE static F term(const Operands<F>& x) { \
      return formula;                               \
    }                                               \
  }

// Whether a term is the maximum or minimum of its group. NaN is, since it wins both.
template <class F>
TM_INLINE bool ties(F a, F b) {
  return a == b || (a != a && b != b);
}

template <class F>
TM_INLINE F leaky_slope(const Operands<F>& x) {
  return x.left + x.right <= 0 ? x.negative_slope : F{1};
}

TM_MESSAGE(Weighted, x.value);
TM_MESSAGE(Product, (x.value * x.left));

// The derivative of a maximum, and the number of terms that share it.
TM_MESSAGE(TieMask, ties(x.left, x.right) ? x.value : F{0});
TM_MESSAGE(TieCount, ties(x.left, x.right) ? F{1} : F{0});

// GATv2's score before its sum over a head, and its derivative.
TM_MESSAGE(LeakyAdd, (x.value * (x.left + x.right) * leaky_slope(x)));
TM_MESSAGE(LeakySlope, (x.value * leaky_slope(x)));

// GINE's message, and its derivative. NaN passes a ReLU, as in torch.
TM_MESSAGE(ReluAdd, x.left + x.right <= 0 ? F{0} : x.left + x.right);
TM_MESSAGE(BitMask, x.bit ? x.value : F{0});

// The two elementwise steps of a softmax.
TM_MESSAGE(ExpOfDifference, std::exp(x.left - x.right));
TM_MESSAGE(Quotient, x.left / x.right);

#undef TM_MESSAGE

// Their names, for a job or an operator.
enum Kind {
  kWeighted,
  kProduct,
  kTieMask,
  kTieCount,
  kLeakyAdd,
  kLeakySlope,
  kReluAdd,
  kBitMask,
  kExpOfDifference,
  kQuotient
};

// Calls `body` with the type of that name, so that a loop inside it has no branch on the kind.
template <class Body>
TM_INLINE void with_message(Kind kind, const Body& body) {
  if (kind == kWeighted) return body(Weighted{});
  if (kind == kProduct) return body(Product{});
  if (kind == kTieMask) return body(TieMask{});
  if (kind == kTieCount) return body(TieCount{});
  if (kind == kLeakyAdd) return body(LeakyAdd{});
  if (kind == kLeakySlope) return body(LeakySlope{});
  if (kind == kReluAdd) return body(ReluAdd{});
  if (kind == kBitMask) return body(BitMask{});
  kind == kExpOfDifference ? body(ExpOfDifference{}) : body(Quotient{});
}

}  // namespace torchmask::message
