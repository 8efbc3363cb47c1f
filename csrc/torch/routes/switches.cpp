#include "switches.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <map>

namespace torchmask::routes {
namespace {

std::atomic<bool> enabled{false}, dropout_enabled{false}, thresholds_ignored{false};

// The thread that switched dropout on, and the number of the first autograd node that it made then.
uint64_t switching_thread, first_routed_node;

// A block that is suspended in a generator may end on another thread, even after its own has ended.
using OpenBlocks = std::shared_ptr<std::atomic<int>>;
thread_local OpenBlocks open_overrides;

std::map<std::string, Counts>& all_counts() {
  static std::map<std::string, Counts> counts;
  return counts;
}

void install_once() {
  static std::once_flag installed;
  std::call_once(installed, install);
}

void set_enabled(bool value) {
  install_once();
  enabled = value;
}

void enable_dropout() {
  install_once();
  if (dropout_enabled) return;
  switching_thread = at::RecordFunction::currentThreadId();
  first_routed_node = at::sequence_number::peek();
  dropout_enabled = true;
}

// Returns a handle for end_override.
int64_t begin_override() {
  install_once();
  if (!open_overrides) open_overrides = std::make_shared<std::atomic<int>>(0);
  ++*open_overrides;
  return reinterpret_cast<int64_t>(new OpenBlocks(open_overrides));
}

void end_override(int64_t handle) {
  const std::unique_ptr<OpenBlocks> blocks(reinterpret_cast<OpenBlocks*>(handle));
  --**blocks;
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

bool is_on() {
  return enabled.load(std::memory_order_relaxed) || (open_overrides && *open_overrides > 0);
}

bool routes_dropout() {
  if (!dropout_enabled) return false;
  const auto node = torch::autograd::get_current_node();
  TORCH_CHECK(
      !node || node->thread_id() != switching_thread || node->sequence_nr() >= first_routed_node,
      "torchmask: a dropout is running again in the backward pass of a graph that was built before "
      "enable(dropout=True), and would draw another mask. Call that before the forward pass.");
  return true;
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
  define_unobserved("_enable_dropout", &enable_dropout);
  define_unobserved("_begin_override", &begin_override);
  define_unobserved("_end_override", &end_override);
  define_unobserved("_route_counts", &read_counts);
  define_unobserved("_ignores_thresholds", &ignores_thresholds);
  library.def("_ignore_thresholds", [](bool value) { thresholds_ignored = value; });
}

}  // namespace torchmask::routes
