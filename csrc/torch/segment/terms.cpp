#include "terms.h"

namespace torchmask {
namespace {

// Rows narrower than this cost less to read at random than their results do to write so.
constexpr int64_t kSortedRowBytes = 64;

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

Edges Edges::reversed() const {
  const Message& m = message;
  return {sources,
          groups,
          {m.kind, m.by_source, m.by_group, m.by_member, m.negative_slope, !m.is_reversed}};
}

Edges Edges::narrowed(int64_t members, int64_t rows) const {
  Edges edges = *this;
  const ScalarType dtype = id_dtype(members, rows);
  for (Tensor* list :
       {&edges.groups.ids, &edges.groups.sort, &edges.sources.ids, &edges.sources.sort}) {
    if (list->defined() && list->scalar_type() != dtype) *list = list->to(dtype);
  }
  return edges;
}

Terms::Terms(ScalarType dtype, int64_t outer, int64_t inner, const Tensor& values,
             const Edges& edges, const Tensor& weights, int64_t heads)
    : given_(dtype),
      dtype_(reduced_as(dtype)),
      inner_(inner),
      groups_(edges.groups),
      sources_(edges.sources),
      weights_(weights) {
  job_.type = number_of(dtype_);
  job_.outer = outer;
  job_.inner = at::isComplexType(dtype) ? 2 * inner : inner;
  job_.values = hold_rows(values);
  job_.sources = {hold_integers(sources_.ids)};
  job_.weights = hold_weights(weights);
  job_.message = hold_message(edges.message);
  job_.heads = heads;
  for (const Tensor& each :
       {weights, job_.message.compares() ? edges.message.by_member : Tensor()}) {
    if (each.defined()) job_.heads = greater(job_.heads, each.size(1));
  }
}

job::Message Terms::hold_message(const Message& given) {
  job::Message m{given.kind, hold_rows(given.by_group), hold_rows(given.by_source)};
  m.negative_slope = given.negative_slope;
  if (m.compares()) {
    m.tie_weights = hold_weights(given.by_member), m.weighs_left = given.is_reversed;
  } else if (m.kind == message::kBitMask) {
    m.bits = held_.emplace_back(given.by_member.contiguous()).const_data_ptr<uint8_t>();
  } else if (given.by_member.defined()) {
    m.left = hold_rows(given.by_member), m.left_is_by_member = true;
  }
  return m;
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
  return {held_.emplace_back(weights).const_data_ptr(), weights.stride(0),
          weights.size(1) > 1 ? weights.stride(1) : 0};
}

Integers Terms::hold_integers(const Tensor& list) {
  return list.defined() ? integers_of(held_.emplace_back(list.contiguous())) : Integers{};
}

void Terms::sort_lists(const Backend& backend, SegmentPlan& plan) {
  if (!plan.gains_from_sorting(backend, sources_.ids)) return;
  job_.sources = {hold_integers(plan.sorted(backend, sources_.ids)), /*are_sorted=*/true};
  const job::Message& m = job_.message;
  if (m.tie_weights.data || m.bits || m.left_is_by_member) return;
  if (weights_.defined()) {
    if (weights_.size(1) > 1) return;
    job_.weights = hold_weights(plan.sorted(backend, weights_.contiguous()));
  }
  plan.segments
      .order = {};  // Every list now follows the sort, so no kernel needs to look a member up.
}

void Terms::spmm(const Backend& backend, const SegmentPlan& plan, Reduction reduction,
                 const Tensor& base, bool includes_base, const Tensor& output) const {
  if (output.scalar_type() != given_ || given_ == dtype_) {
    return spmm_as_given(backend, plan, reduction, base, includes_base, output);
  }
  const Tensor wide = allocate(output.sym_sizes(), output.options().dtype(dtype_));
  spmm_as_given(backend, plan, reduction, base.defined() ? wide.copy_(base) : base, includes_base,
                wide);
  output.copy_(wide);
}

void Terms::spmm_as_given(const Backend& backend, const SegmentPlan& plan, Reduction reduction,
                          Tensor base, bool includes_base, const Tensor& output) const {
  const Segments& groups = plan.segments;
  if (base.defined() && !base.is_contiguous()) base = output.copy_(base);

  c10::SmallVector<int64_t, 8> spans;
  int64_t blocks = 0;
  for (int64_t span = kFanOut; plan.longest / span >= kLeastPartials; span *= kFanOut) {
    spans.push_back(span);
    blocks += groups.members / span;
  }
  const Tensor tree = spans.empty() ? Tensor()
                                    : allocate(SymInt(job_.outer * blocks * job_.inner),
                                               output.options().dtype(accumulator_of(dtype_)));
  char* const start = spans.empty() ? nullptr : static_cast<char*>(tree.data_ptr());
  job::Spmm job{job_,   is_sum(reduction) ? Reduction::kSum : reduction,
                groups, start,
                0,      nullptr,
                false,  start,
                true};
  for (const int64_t span : spans) {
    job.segments.block_span = span;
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
         output.scalar_type() != dtype_};
  backend.run(&job);
}

job::EachMember Terms::each_member(int64_t members, int64_t groups, int64_t sources,
                                   const Tensor& output) {
  job::EachMember job{job_, members, {}, {hold_integers(groups_.ids)}, output.data_ptr()};
  // In the order of a sort, one end's rows are each read just once, but the results are scattered.
  if (job_.inner * size_of(job_.type) < kSortedRowBytes) return job;
  const bool by_groups = groups_.sort.defined();
  sort_.emplace(by_groups ? groups_.sort : sources_.sort, by_groups ? groups : sources);
  job.order = sort_->order;
  if (job.order.data)
    (by_groups ? job.groups : job.terms.sources) = job::Ends{sort_->keys, /*are_sorted=*/true};
  return job;
}

}  // namespace torchmask
