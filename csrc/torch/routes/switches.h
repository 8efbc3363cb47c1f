// When routes are taken: under enable() in the whole process, and under override() on one thread.
#pragma once

#include <atomic>

#include "../support/operator.h"

namespace torchmask::routes {

bool is_on();

// Dropout has a switch of its own, which nothing turns off: code that runs twice, as a checkpoint
// does, must draw the same mask both times. This raises in the backward pass of a graph that is
// older than the switch.
bool routes_dropout();

// Lets tests and benchmarks route calls, and `patch` serve batches, of any size.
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
