// The C interface, which no exception may cross.
#include <string>

#include "run.h"

namespace torchmask::cuda {
namespace {

template <class... Jobs>
void run_kind(size_t kind, const void* job, const Queue& queue, std::variant<const Jobs*...>) {
  size_t place = 0;
  ((place++ == kind ? run(*static_cast<const Jobs*>(job), queue) : void()), ...);
}

const char* try_to_run(size_t kind, const void* job, const TorchmaskQueue* host) try {
  cudaGetLastError();  // An earlier job's error must not pass for this one's.
  run_kind(kind, job, {static_cast<cudaStream_t>(host->stream), *host}, job::AnyJob());
  return nullptr;
} catch (const std::exception& error) {
  thread_local std::string message;
  return (message = error.what()).c_str();
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status);
  return status != cudaStreamCaptureStatusNone;
}

const TorchmaskCuda library{TORCHMASK_ABI, try_to_run, is_capturing, has_dropout_product};

}  // namespace
}  // namespace torchmask::cuda

const TorchmaskCuda* torchmask_cuda() { return &torchmask::cuda::library; }
