// A job is a plain struct that describes one kernel launch, or a few. The operators have checked
// its arguments: its pointers are on the back end's device, and its outputs are not empty, and are
// contiguous unless they are Views. Each back end specialises `run` for the jobs in AnyJob.
#pragma once

#include <variant>

#include "jobs/dropout.h"
#include "jobs/index.h"
#include "jobs/lora.h"
#include "jobs/masks.h"
#include "jobs/segment.h"

namespace torchmask::job {

using AnyJob =
    std::variant<const Dropout*, const Pack*, const CountBefore*, const Compress*, const Positions*,
                 const Pad*, const Merge*, const Fill*, const Resolve*, const Gather*, const Sort*,
                 const FindOffsets*, const FindIds*, const Spmm*, const Sddmm*, const ReluMask*,
                 const WriteTerms*, const CopyPairs*, const Scatter*, const DropoutProduct*,
                 const AssertCount*, const PostCounts*>;

// These need tensor cores, or serve asynchronous execution.
template <class Job>
constexpr bool kNeedsGpu = std::is_same_v<Job, DropoutProduct> ||
                           std::is_same_v<Job, AssertCount> || std::is_same_v<Job, PostCounts>;

}  // namespace torchmask::job
