#include "autograd.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "memory.h"

namespace torchmask {
namespace {

namespace autograd = torch::autograd;

class Backward final : public autograd::TraceableFunction {
 public:
  Backward(const char* name, TensorList inputs, TensorList saved, Pullback pullback)
      : name_(name), pullback_(std::move(pullback)) {
    set_next_edges(autograd::collect_next_edges(inputs));
    for (const Tensor& tensor : saved) saved_.emplace_back(tensor, /*is_output=*/false);
  }

  std::string name() const override { return std::string("Torchmask") + name_ + "Backward"; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto& variable : saved_) variable.reset_data();
  }

 private:
  Tensors apply(Tensors&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!grads[0].defined()) return Tensors(num_outputs());
    Gradient gradient{std::move(grads[0]), {}, {}};
    for (const auto& variable : saved_) gradient.saved.push_back(variable.unpack());
    for (size_t i = 0; i < num_outputs(); ++i) {
      gradient.wanted.push_back(task_should_compute_output(i));
    }
    return pullback_(gradient);
  }

  const char* name_;
  Pullback pullback_;
  std::vector<autograd::SavedVariable> saved_;
};

using NodePointer = decltype(autograd::Edge::function);

// torch holds nodes by shared_ptr in 2.11, and by intrusive_ptr in later releases.
template <class Node, class... Args>
NodePointer make_node(Args&&... args) {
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

bool requires_grad(TensorList inputs) {
  return c10::GradMode::is_enabled() && std::any_of(inputs.begin(), inputs.end(), [](auto& input) {
           return input.defined() && input.requires_grad();
         });
}

bool has_tangent(TensorList inputs) {
  return std::any_of(inputs.begin(), inputs.end(),
                     [](auto& input) { return input.defined() && input._fw_grad(0).defined(); });
}

Tensor record(const char* name, TensorList inputs, TensorList saved,
              c10::function_ref<Tensor()> forward, Pushforward pushforward, Pullback pullback) {
  NodePointer node;
  if (requires_grad(inputs)) node = make_node<Backward>(name, inputs, saved, std::move(pullback));
  Tensor result;
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    result = forward();
  }
  if (node && result.is_same(inputs[0])) {
    autograd::rebase_history(result, node);
  } else if (node) {
    autograd::set_history(result, node);
  }
  if (has_tangent(inputs)) {
    Tensors tangents;
    for (const Tensor& input : inputs) tangents.push_back(tangent_of(input));
    result._set_fw_grad(pushforward(tangents), 0, /*is_inplace_op=*/false);
  }
  return result;
}

bool is_transforming() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

bool has_real_data(const Tensor& tensor) {
  return !at::isTensorSubclassLike(tensor) && !is_transforming();
}

}  // namespace torchmask
