// The routes: each of torch's ops, with the adapter that takes its calls to torchmask.
#include <ATen/ops/_embedding_bag_dense_backward_ops.h>
#include <ATen/ops/_index_put_impl_ops.h>
#include <ATen/ops/alpha_dropout_native.h>
#include <ATen/ops/alpha_dropout_ops.h>
#include <ATen/ops/dropout_native.h>
#include <ATen/ops/dropout_ops.h>
#include <ATen/ops/embedding_dense_backward_ops.h>
#include <ATen/ops/embedding_ops.h>
#include <ATen/ops/feature_alpha_dropout_native.h>
#include <ATen/ops/feature_alpha_dropout_ops.h>
#include <ATen/ops/feature_dropout_native.h>
#include <ATen/ops/feature_dropout_ops.h>
#include <ATen/ops/gather_ops.h>
#include <ATen/ops/index_add_ops.h>
#include <ATen/ops/index_ops.h>
#include <ATen/ops/index_select_ops.h>
#include <ATen/ops/masked_fill_ops.h>
#include <ATen/ops/masked_scatter_ops.h>
#include <ATen/ops/masked_select_ops.h>
#include <ATen/ops/nonzero_ops.h>
#include <ATen/ops/nonzero_static_ops.h>
#include <ATen/ops/scatter_add_ops.h>
#include <ATen/ops/scatter_reduce_ops.h>
#include <ATen/ops/take_ops.h>

#include "dropout_adapters.h"
#include "index_adapters.h"

namespace torchmask::routes {
namespace {

// torch warns that a kernel is being overridden, which here is the purpose.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void install() {
  namespace op = at::_ops;
  namespace stock = at::native;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);

  // clang-format off
  Route<op::dropout, dropout<kElements>>::replace<stock::dropout>(aten);
  Route<op::dropout_, dropout<kInPlace>>::replace<stock::dropout_>(aten);
  Route<op::feature_dropout, dropout<kChannels>>::replace<stock::feature_dropout>(aten);
  Route<op::feature_dropout_, dropout<kChannels | kInPlace>>::replace<stock::feature_dropout_>(aten);
  Route<op::alpha_dropout, dropout<kAlpha>>::replace<stock::alpha_dropout>(aten);
  Route<op::alpha_dropout_, dropout<kAlpha | kInPlace>>::replace<stock::alpha_dropout_>(aten);
  Route<op::feature_alpha_dropout, dropout<kChannels | kAlpha>>
      ::replace<stock::feature_alpha_dropout>(aten);
  Route<op::feature_alpha_dropout_, dropout<kChannels | kAlpha | kInPlace>>
      ::replace<stock::feature_alpha_dropout_>(aten);
  // clang-format on

  Route<op::masked_select, masked_select>::add(aten, kWithDerivative);
  Route<op::masked_scatter, masked_scatter<false>>::add(aten, kWithDerivative);
  Route<op::masked_scatter_, masked_scatter<true>>::add(aten, kWithDerivative);
  Route<op::masked_fill_Scalar, masked_fill<false, Scalar>>::add(aten, kWithDerivative);
  Route<op::masked_fill_Tensor, masked_fill<false, Tensor>>::add(aten, kWithDerivative);
  Route<op::masked_fill__Scalar, masked_fill<true, Scalar>>::add(aten, kWithDerivative);
  Route<op::masked_fill__Tensor, masked_fill<true, Tensor>>::add(aten, kWithDerivative);
  Route<op::nonzero, nonzero>::add(aten, kBelowAutograd);
  Route<op::nonzero_static, nonzero_static>::add(aten, kBelowAutograd);

  Route<op::index_Tensor, index>::add(aten, kWithDerivative);
  Route<op::take, take>::add(aten, kWithDerivative);
  Route<op::index_select, index_select>::add(aten, kWithDerivative);
  Route<op::gather, gather>::add(aten, kWithDerivative);
  Route<op::index_add, index_add<false>>::add(aten, kWithDerivative);
  Route<op::index_add_, index_add<true>>::add(aten, kWithDerivative);
  Route<op::scatter_add, scatter_add<false>>::add(aten, kWithDerivative);
  Route<op::scatter_add_, scatter_add<true>>::add(aten, kWithDerivative);
  Route<op::embedding, embedding>::add(aten, kWithDerivative);

  // At repeated indices and at ties, torch's derivatives of these differ from torchmask's.
  Route<op::_index_put_impl_, index_put>::add(aten, kBelowAutograd, "index_put_");
  Route<op::scatter_reduce_two, scatter_reduce<false>>::add(aten, kBelowAutograd);
  Route<op::scatter_reduce__two, scatter_reduce<true>>::add(aten, kBelowAutograd);

  Route<op::embedding_dense_backward, embedding_gradient>::add(aten, kBelowAutograd);
  Route<op::_embedding_bag_dense_backward, bag_gradient>::add(aten, kBelowAutograd,
                                                              "embedding_bag_backward");
}

}  // namespace torchmask::routes
