#include "switches.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <map>

namespace torchmask::routes {
namespace {

std::atomic<bool> enabled{false}, enabled_in_forward{false}, thresholds_ignored{false};
thread_local int open_overrides = 0;

// Set when override() has drawn a mask under no_grad, as the first pass of a cached loss does.
std::atomic<bool> may_be_replayed{false};

// A call of enable() or disable(), placed among the autograd nodes of its thread.
struct Switch {
  uint64_t thread, next_node;
  bool was_enabled;
};

std::mutex mutex;
std::vector<Switch> switches;

std::map<std::string, Counts>& all_counts() {
  static std::map<std::string, Counts> counts;
  return counts;
}

// In backward, a checkpoint must run as it did when its graph was built. The switches tell how that
// was for a node that their own thread made before them. Any other node, of another thread or of a
// nested checkpoint, goes by the latest forward pass.
bool was_enabled_for(const torch::autograd::Node& node) {
  const std::lock_guard<std::mutex> lock(mutex);
  bool answer = enabled_in_forward;
  for (auto it = switches.rbegin(); it != switches.rend(); ++it) {
    if (it->thread != node.thread_id()) continue;
    if (it->next_node <= node.sequence_nr()) break;
    answer = it->was_enabled;
  }
  return answer;
}

void install_once() {
  static std::once_flag installed;
  std::call_once(installed, install);
}

void set_enabled(bool value) {
  install_once();
  const std::lock_guard<std::mutex> lock(mutex);
  if (enabled.exchange(value) == value) return;
  switches.push_back({at::RecordFunction::currentThreadId(), at::sequence_number::peek(), !value});
}

void count_override(int64_t change) {
  install_once();
  open_overrides += change;
}

c10::Dict<std::string, std::vector<int64_t>> read_counts() {
  install_once();
  c10::Dict<std::string, std::vector<int64_t>> result;
  for (const auto& [name, counts] : all_counts()) {
    result.insert(name, std::vector<int64_t>{counts.routed, counts.left});
  }
  return result;
}

}  // namespace

bool is_on() { return enabled.load(std::memory_order_relaxed) || open_overrides > 0; }

bool is_on_for_every_run() {
  const auto node = torch::autograd::get_current_node();
  return node ? was_enabled_for(*node) : (enabled_in_forward = enabled.load());
}

bool is_on_for_dropout() {
  if (is_on_for_every_run()) return true;

  // A second run comes in backward, when the block may have ended. So both runs are left to torch.
  const bool in_function_forward =
      !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
  if (in_function_forward || has_saved_tensor_hooks()) return false;
  const bool in_backward = torch::autograd::get_current_node() != nullptr;
  if (in_backward && may_be_replayed.exchange(false)) {
    TORCH_WARN(
        "torchmask: a dropout is running in backward, with torch's mask, after one ran under "
        "no_grad inside override(), with torchmask's. If this one replays that one, as in a cached "
        "loss, the gradients are wrong. Use torchmask.enable() in place of override().");
  }
  if (in_backward || open_overrides == 0) return false;
  if (!c10::GradMode::is_enabled()) may_be_replayed = true;
  return true;
}

bool has_saved_tensor_hooks() {
  return at::SavedTensorDefaultHooks::get_hooks(/*ignore_is_tracing=*/true).has_value();
}

bool ignores_thresholds() { return thresholds_ignored.load(std::memory_order_relaxed); }

Counts& counts_of(const std::string& name) { return all_counts()[name]; }

TORCH_LIBRARY_FRAGMENT(torchmask, library) {
  // These are no part of the user's program, so no tracer or mode may record them.
  const auto define_unobserved = [&](const char* name, auto* function) {
    library.def(name, function);
    for (const auto key :
         {c10::DispatchKey::Tracer, c10::DispatchKey::Python, c10::DispatchKey::PreDispatch}) {
      library.impl(name, torch::dispatch(key, function));
    }
  };
  define_unobserved("_set_enabled", &set_enabled);
  define_unobserved("_count_override", &count_override);
  define_unobserved("_route_counts", &read_counts);
  library.def("_ignore_thresholds", [](bool value) { thresholds_ignored = value; });
}

}  // namespace torchmask::routes
