#include "strategy.h"

#include <ATen/Context.h>

#include "../../kernels/cpu/tuning.h"

namespace torchmask {
namespace {

constexpr int64_t kNarrowRowBytes = 64;

// Without a sort, results that need a wider type gather in a copy of the output. It may have this
// many rows for each member.
constexpr int64_t kCopiedRows = 8;

// Lets tests take either way at any size, where both are right.
enum Preference { kFaster, kSort, kNoSort };
std::atomic<int64_t> preference{kFaster};

bool needs_pass_over_output(const ScatterProblem& p) {
  return p.wide_dtype() != p.dtype || p.how.reduction == Reduction::kMean;
}

// Atomics add in no fixed order, which only a plain sum of floats may show.
bool may_use_atomics(const ScatterProblem& p) {
  return !is_sum(p.how.reduction) ||
         at::isIntegralType(reduced_as(p.dtype), /*includeBool=*/false) ||
         (p.how.reduction == Reduction::kSum && p.how.includes_base && !p.how.deterministic &&
          !at::globalContext().deterministicAlgorithms());
}

bool skips_sort(const ScatterProblem& p, bool on_gpu) {
  if (p.has_sort || (on_gpu && !may_use_atomics(p))) return false;
  if (preference != kFaster) return preference == kNoSort;
  const bool passes = needs_pass_over_output(p), narrow = are_narrow(p.dtype, p.table.inner);
  if (passes && p.table.length > kCopiedRows * p.members) return false;
  const int64_t row = p.table.outer * p.table.inner, terms = p.members * row;
  if (!on_gpu)
    return narrow || terms + (passes ? p.table.length * row : 0) < cpu::tuning::kUnsortedElements;
  using namespace cuda::tuning;
  if (!passes && (terms < kUnsortedElements || !p.is_contiguous)) return true;
  return terms < kUnsortedWidenedElements ||
         (narrow && (!is_sum(p.how.reduction) || p.members / p.table.length < kCrowdedRow));
}

bool writes_only_named_rows(const ScatterProblem& p, Strategy strategy) {
  if (reduced_as(p.dtype) != p.dtype || strategy == Strategy::kByLimbs) return false;
  if (strategy == Strategy::kSorted) return p.is_contiguous;
  return p.how.includes_base ? p.how.reduction != Reduction::kMean : !needs_pass_over_output(p);
}

}  // namespace

ScalarType ScatterProblem::wide_dtype() const {
  const ScalarType reduced = reduced_as(dtype);
  if (how.reduction == Reduction::kMean && reduced == at::kInt) return at::kLong;
  return size_of(number_of(reduced)) == 2 ? c10::promoteTypes(reduced, at::kFloat) : reduced;
}

Strategy choose_strategy(const ScatterProblem& p, bool on_gpu) {
  const Strategy strategy = p.dtype == at::kLong && p.how.reduction == Reduction::kMean
                                ? Strategy::kByLimbs
                            : skips_sort(p, on_gpu) ? Strategy::kUnsorted
                                                    : Strategy::kSorted;
  return p.in_place && !writes_only_named_rows(p, strategy) ? Strategy::kThroughCopy : strategy;
}

bool are_narrow(ScalarType dtype, const SymInt& row_elements) {
  const SymInt bytes = row_elements * c10::elementSize(reduced_as(dtype));
  return TORCH_STATICALLY_KNOWN_TRUE(bytes.sym_lt(kNarrowRowBytes));
}

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  library.def("_prefer_sort", [](std::optional<bool> sorts) {
    preference = !sorts ? kFaster : *sorts ? kSort : kNoSort;
  });
}

}  // namespace torchmask
