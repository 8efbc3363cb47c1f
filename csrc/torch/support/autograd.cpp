#include "autograd.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "memory.h"

namespace torchmask {
namespace {

namespace autograd = torch::autograd;

class Backward final : public autograd::TraceableFunction {
 public:
  Backward(const char* name, TensorList inputs, Pullback pullback)
      : name_(name), pullback_(std::move(pullback)) {
    set_next_edges(autograd::collect_next_edges(inputs));
  }

  void save(const Tensor& tensor, bool is_result) { saved_.emplace_back(tensor, is_result); }

  std::string name() const override { return std::string("Torchmask") + name_ + "Backward"; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto& variable : saved_) variable.reset_data();
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "compiled autograd cannot take ", name(),
                                ", the node of a torchmask op or of one that torchmask.enable() "
                                "routed; compile the forward pass too");
  }

 private:
  Tensors apply(Tensors&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (std::none_of(grads.begin(), grads.end(), [](auto& grad) { return grad.defined(); })) {
      return Tensors(num_outputs());
    }
    Gradient gradient{std::move(grads), {}, {}};
    for (const auto& variable : saved_) gradient.saved.push_back(variable.unpack(getptr()));
    for (size_t i = 0; i < num_outputs(); ++i) {
      gradient.wanted.push_back(task_should_compute_output(i));
    }
    return pullback_(gradient);
  }

  const char* name_;
  Pullback pullback_;
  std::vector<autograd::SavedVariable> saved_;
};

// torch holds nodes by shared_ptr in 2.11, and by intrusive_ptr in later releases.
template <class Node, class... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
  } else {
    return std::shared_ptr<Node>(new Node(std::forward<Args>(args)...),
                                 [](Node* node) { deleteNode(node); });
  }
}

Tensor tangent_of(const Tensor& input) {
  if (!input.defined()) return input;
  const Tensor& tangent = input._fw_grad(0);
  return tangent.defined() ? tangent.to(input.scalar_type())
                           : expanded_zeros(input.sym_sizes(), input.options());
}

}  // namespace

Tensor Gradient::of_result(int k) const {
  const Tensor& grad = as_given[k];
  return grad.defined() && grad.layout() != at::kStrided ? grad.to_dense() : grad;
}

bool requires_grad(TensorList inputs) {
  return c10::GradMode::is_enabled() && std::any_of(inputs.begin(), inputs.end(), [](auto& input) {
           return input.defined() && input.requires_grad();
         });
}

bool has_tangent(TensorList inputs) {
  return std::any_of(inputs.begin(), inputs.end(),
                     [](auto& input) { return input.defined() && input._fw_grad(0).defined(); });
}

void record(const char* name, TensorList inputs, Saved saved, c10::function_ref<Tensors()> forward,
            c10::function_ref<Tensors(const Tensors&)> pushforward, Pullback pullback) {
  decltype(make_node<Backward>(name, inputs, pullback)) node;
  if (requires_grad(inputs)) {
    node = make_node<Backward>(name, inputs, std::move(pullback));
    for (const Tensor& tensor : saved.tensors) node->save(tensor, /*is_result=*/false);
  }
  Tensors results;
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    results = forward();
  }
  if (node && results[0].is_same(inputs[0])) {
    autograd::rebase_history(results[0], node);
  } else if (node) {
    autograd::set_history(results, node);
  }
  if (has_tangent(inputs)) {
    Tensors tangents;
    for (const Tensor& input : inputs) tangents.push_back(tangent_of(input));
    tangents = pushforward(tangents);
    for (size_t k = 0; k < results.size(); ++k)
      results[k]._set_fw_grad(tangents[k], 0, /*is_inplace_op=*/false);
  }
  // Last, so that a result is saved with its tangent.
  if (node) {
    for (const int k : saved.results) node->save(results[k], /*is_result=*/true);
  }
}

bool is_transforming() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

bool has_saved_tensor_hooks() {
  return at::SavedTensorDefaultHooks::get_hooks(/*ignore_is_tracing=*/true).has_value();
}

bool has_real_data(const Tensor& tensor) {
  return !at::isTensorSubclassLike(tensor) && !is_transforming();
}

bool holds_its_values(const Tensor& tensor) {
  return has_real_data(tensor) && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && !has_tangent(tensor);
}

}  // namespace torchmask
