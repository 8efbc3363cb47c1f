#include "terms.h"

namespace torchmask {
namespace {

// The fan-out doubles each time that twice as many rows fit a warp. It fixes the order of the
// additions, so it must not depend on strides or alignment.
int fan_out_bits(const Backend& backend, const job::Terms& terms, const Segments& groups) {
  int bits = kFanOutBits;
  const bool has_kernel = backend.gpu() && groups.offsets.data && !groups.keys.wide &&
                          accumulator_size(terms.type) == sizeof(float) &&
                          !terms.gate.by_group.data;
  // Each outer slice gets warps of its own, which few members would leave idle.
  if (!has_kernel || groups.members < kMostEntries) return bits;
  const Gpu::Tuning tuning = backend.gpu()->tuning();
  const int64_t row_bytes = terms.inner * size_of(terms.type);
  const bool are_long = groups.members / kFanOut >= groups.rows;
  if (row_bytes > (are_long ? tuning.narrow_row_bytes_of_long_groups : tuning.narrow_row_bytes))
    return bits;
  for (int lanes = 32; lanes / 2 >= ceil_div(row_bytes, 16); lanes /= 2) ++bits;
  return bits;
}

}  // namespace

ScalarType reduced_as(ScalarType dtype) {
  if (dtype == at::kInt || dtype == at::kLong) return dtype;
  if (at::isIntegralType(dtype, /*includeBool=*/true))
    return c10::elementSize(dtype) < 4 ? at::kInt : at::kLong;
  return c10::elementSize(dtype) == 1 ? at::kFloat : dtype;
}

ScalarType accumulator_of(ScalarType dtype) {
  if (at::isIntegralType(dtype, /*includeBool=*/true)) return at::kLong;
  return c10::toRealValueType(dtype) == at::kDouble ? at::kDouble : at::kFloat;
}

Number number_of(ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kHalf:
      return Number::kHalf;
    case at::kBFloat16:
      return Number::kBFloat16;
    case at::kFloat:
      return Number::kFloat;
    case at::kDouble:
      return Number::kDouble;
    case at::kInt:
      return Number::kInt32;
    default:
      TORCH_INTERNAL_ASSERT(dtype == at::kLong);
      return Number::kInt64;
  }
}

Tensor mean_by_limbs(const Tensor& terms, const Tensor& base, int64_t members,
                     c10::function_ref<Tensor(const Tensor&, const Tensor&)> sum) {
  const auto sum_of = [&](const auto& part) {
    return sum(part(terms), base.defined() ? part(base) : base);
  };
  const Tensor counts =
      sum_of([](const Tensor& t) { return t.new_ones({}).expand(t.sizes()); }).clamp_min_(1);
  // A step's dividend is below 2 * count * 2^bits, which must fit 63 bits.
  const int bits = members < 1 << 30 ? 32 : 8;
  Tensor mean, remainder;
  for (int shift = 64 - bits; shift >= 0; shift -= bits) {
    Tensor dividend = sum_of([&](const Tensor& t) {
      const Tensor shifted = t.bitwise_right_shift(shift);  // The top limb keeps the sign.
      return mean.defined() ? shifted.bitwise_and_(int64_t{low_bits(bits)}) : shifted;
    });
    if (mean.defined()) dividend.add_(remainder.bitwise_left_shift_(bits));
    const Tensor quotient = dividend.div(counts, "floor");
    remainder = dividend.remainder(counts);
    mean = mean.defined() ? mean.bitwise_left_shift_(bits).add_(quotient) : quotient;
  }
  return mean;
}

Terms::Terms(ScalarType dtype, int64_t outer, int64_t inner, const Tensor& values,
             const Tensor& sources, const Tensor& weights, const Gate& gate)
    : given_(dtype), dtype_(reduced_as(dtype)), inner_(inner) {
  job_.type = number_of(dtype_);
  job_.outer = outer;
  job_.inner = at::isComplexType(dtype) ? 2 * inner : inner;
  job_.values = hold_rows(values);
  job_.counts_ties = !values.defined();
  job_.sources = hold_integers(sources);
  job_.weights = hold_weights(weights);
  job_.gate = {hold_rows(gate.by_group), hold_rows(gate.by_source), hold_weights(gate.weights),
               gate.result_is_by_group};
}

job::Rows Terms::hold_rows(const Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0) return {};
  const int64_t rows = tensor.numel() / (job_.outer * inner_), reals = job_.inner / inner_;
  if (tensor.is_contiguous() && tensor.scalar_type() == dtype_) {
    return {held_.emplace_back(tensor).const_data_ptr(), rows * job_.inner, job_.inner};
  }
  Tensor view = tensor.reshape({job_.outer, rows, inner_});
  if (view.scalar_type() != dtype_ || (inner_ > 1 && view.stride(2) != 1)) {
    for (const int d : {0, 1}) {  // What is broadcast is copied only once.
      if (view.stride(d) == 0) view = view.narrow(d, 0, 1);
    }
    view = view.to(dtype_).contiguous();
  }
  const auto stride = [&](int d) { return view.size(d) > 1 ? view.stride(d) * reals : 0; };
  return {held_.emplace_back(view).const_data_ptr(), stride(0), stride(1)};
}

job::Weights Terms::hold_weights(const Tensor& weights) {
  if (!weights.defined()) return {};
  TORCH_INTERNAL_ASSERT(weights.scalar_type() == accumulator_of(dtype_));
  return {held_.emplace_back(weights).const_data_ptr(), weights.stride(0)};
}

Integers Terms::hold_integers(const Tensor& list) {
  return list.defined() ? integers_of(held_.emplace_back(list.contiguous())) : Integers{};
}

void Terms::follow(const Backend& backend, Grouping& grouping) {
  Integers& order = grouping.segments.order;
  const int64_t members = grouping.segments.members;
  if (!order.data || !job_.sources.data) return;
  const Indices indices{order.data,       order.wide ? IndexType::kInt64 : IndexType::kInt32,
                        members,          IndexMode::kFill,
                        Divider(members), nullptr};
  const auto reordered = [&](const void* list, int element_size, int64_t stride) {
    const auto bytes = held_[0].options().dtype(at::kByte);
    void* output = held_.emplace_back(allocate(SymInt(members * element_size), bytes)).data_ptr();
    const job::Gather job{
        element_size, 1,     1, indices, {const_cast<void*>(list), layout_of(members, stride)},
        {},           output};
    backend.run(&job);
    return output;
  };
  job_.sources.data = reordered(job_.sources.data, job_.sources.wide ? 8 : 4, 1);
  for (job::Weights* weights : {&job_.weights, &job_.gate.weights}) {
    if (weights->data)
      *weights = {reordered(weights->data, accumulator_size(job_.type), weights->stride), 1};
  }
  order = {};
}

void Terms::reduce(const Backend& backend, const Grouping& grouping, Reduction reduction,
                   const Tensor& base, bool includes_base, const Tensor& output) const {
  if (output.scalar_type() != given_ || given_ == dtype_) {
    return reduce_as_given(backend, grouping, reduction, base, includes_base, output);
  }
  const Tensor wide = allocate(output.sym_sizes(), output.options().dtype(dtype_));
  reduce_as_given(backend, grouping, reduction, base.defined() ? wide.copy_(base) : base,
                  includes_base, wide);
  output.copy_(wide);
}

void Terms::reduce_as_given(const Backend& backend, const Grouping& grouping, Reduction reduction,
                            Tensor base, bool includes_base, const Tensor& output) const {
  const Segments& groups = grouping.segments;
  if (base.defined() && !base.is_contiguous()) base = output.copy_(base);

  const int bits = fan_out_bits(backend, job_, groups);
  c10::SmallVector<int64_t, 8> spans;
  int64_t nodes = 0;
  for (int64_t span = 1 << bits; grouping.longest / span >= kLeastNodes; span <<= bits) {
    spans.push_back(span);
    nodes += groups.members / span;
  }
  const Tensor tree = spans.empty() ? Tensor()
                                    : allocate(SymInt(job_.outer * nodes * job_.inner),
                                               output.options().dtype(accumulator_of(dtype_)));
  char* const start = spans.empty() ? nullptr : static_cast<char*>(tree.data_ptr());
  job::Reduce job{job_,   is_sum(reduction) ? Reduction::kSum : reduction,
                  groups, start,
                  0,      nullptr,
                  false,  start,
                  true,   bits};
  for (const int64_t span : spans) {
    job.segments.node_span = span;
    job.segments.rows = groups.members / span;
    backend.run(&job);
    job.output = static_cast<char*>(job.output) +
                 job_.outer * job.segments.rows * job_.inner * tree.element_size();
    ++job.levels;
  }
  job = {job_,
         reduction,
         groups,
         start,
         job.levels,
         base.defined() ? base.const_data_ptr() : nullptr,
         base.defined() && includes_base,
         output.data_ptr(),
         output.scalar_type() != dtype_,
         bits};
  backend.run(&job);
}

void Terms::list(const Backend& backend, int64_t members, Integers order, const Tensor& ids,
                 const Tensor& factors, const Tensor& output) {
  const bool rounds = !factors.defined() && given_ != dtype_;
  const Tensor target =
      rounds ? allocate(output.sym_sizes(), output.options().dtype(dtype_)) : output;
  const job::ListTerms job{
      job_, members, order, hold_integers(ids), hold_rows(factors), target.data_ptr()};
  backend.run(&job);
  if (rounds) output.copy_(target);
}

}  // namespace torchmask
