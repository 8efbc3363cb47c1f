// When routes are taken: under enable() in the whole process, and under override() on one thread.
#pragma once

#include <atomic>

#include "../support/operator.h"

namespace torchmask::routes {

bool is_on();

// Whether they are on both now and when this code runs again, or ran before, under checkpointing.
bool is_on_for_every_run();

// Whether a dropout is routed. Its mask must not change when its code runs a second time.
bool is_on_for_dropout();

// Whether hooks pack what autograd saves, as under checkpointing. Such code may run twice.
bool has_saved_tensor_hooks();

// Lets tests and benchmarks route calls of any size.
bool ignores_thresholds();

struct Counts {
  std::atomic<int64_t> routed{0}, left{0};
};

// Those of one of torch's ops, which last for the life of the process.
Counts& counts_of(const std::string& name);

// Puts the routes into the dispatcher. They stay there, since it cannot be changed safely while
// other threads call it.
void install();

}  // namespace torchmask::routes
