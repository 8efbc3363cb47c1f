// CUB's DeviceSelect::Flagged, as a peer.
#include <thrust/iterator/counting_iterator.h>

#include <cstdint>
#include <cub/device/device_select.cuh>

// An element size of 0 selects the positions themselves. A null `scratch` only sets `bytes`.
extern "C" int select_flagged(void* scratch, size_t* bytes, const void* input, int element_size,
                              const bool* mask, void* output, int64_t* count, int64_t n,
                              cudaStream_t stream) {
  const auto select = [&](auto from, auto* to) {
    return cub::DeviceSelect::Flagged(scratch, *bytes, from, mask, to, count, n, stream);
  };
  if (element_size == 2) {
    return select(static_cast<const uint16_t*>(input), static_cast<uint16_t*>(output));
  }
  if (element_size == 4) {
    return select(static_cast<const uint32_t*>(input), static_cast<uint32_t*>(output));
  }
  return select(thrust::counting_iterator<int64_t>(0), static_cast<int64_t*>(output));
}
