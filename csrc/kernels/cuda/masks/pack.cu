// Making a packed mask, and reading counts from it.
#include <cub/block/block_scan.cuh>

#include "../support/warp.cuh"

namespace torchmask::cuda {
namespace {

constexpr int kGroup = kTile * PackedMask::kTilesPerGroup;
constexpr int kPackThreads = kGroup / 128;  // A thread counts 16 bytes of bits.
constexpr int kScanThreads = 1024;

struct BlockSum {
  int before;
  int total;
};

// An exclusive prefix sum over the block, which must pass a barrier between two calls.
template <int kBlockThreads>
__device__ BlockSum block_sum(int value) {
  using Scan = cub::BlockScan<int, kBlockThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  BlockSum sum;
  Scan(storage).ExclusiveSum(value, sum.before, sum.total);
  return sum;
}

// The two kinds of mask. Each writes the bits of the group from `first` to shared memory.
template <class T, class Map>
struct Elements {
  static constexpr int N = greater(8, kPerVector<T>);
  static constexpr bool kFlat = std::is_same_v<Map, Flat>;

  Map map;
  uint64_t significant;

  __device__ void read_group(const void* data, int64_t first, int64_t numel,
                             uint32_t* group) const {
    const Operand<T, const Map&> mask(data, map);
    if (kFlat && mask.is_aligned() && first + kGroup <= numel) {
      constexpr int kBatch = greater<int>(1, tuning::kPackVectors * 16 / (N * sizeof(T)));
      read_vectors<kBatch>(group, [&](int k) { return mask.template load<N>(first + k, Whole{}); });
    } else {
      read_vectors<kFlat && sizeof(T) == 1 ? 4 : 1>(group, [&](int k) {
        return mask.template load<N>(first + k, overlap(first + k, N, numel));
      });
    }
  }

  template <int kBatch, class Load>
  __device__ void read_vectors(uint32_t* group, const Load& load) const {
    using Piece = std::conditional_t<N == 16, uint16_t, uint8_t>;
#pragma unroll 1
    for (int batch = threadIdx.x; batch < kGroup / N; batch += kBatch * kPackThreads) {
      Vec<T, N> loaded[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) loaded[u] = load((batch + u * kPackThreads) * N);
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        reinterpret_cast<Piece*>(group)[batch + u * kPackThreads] =
            truth_bits(loaded[u], significant);
      }
    }
  }
};

struct Bits {
  Layout layout;

  __device__ void read_group(const void* data, int64_t first, int64_t numel,
                             uint32_t* group) const {
    const StoredBits stored{static_cast<const uint64_t*>(data)};
    for (int w = threadIdx.x; w < kGroup / 32; w += kPackThreads) {
      const int64_t i = first + w * 32;
      group[w] = read_bits(layout, i, overlap(i, 32, numel), stored);
    }
  }
};

// Masks that differ only in their addresses, and so share a launch.
struct Batch {
  static constexpr int kMaxMasks = 16;

  int count;
  const void* masks[kMaxMasks];
  PackedMask first;
  // The union of the masks before this batch, and the same with this batch. Either may be null.
  uint64_t *taken_before, *taken_after;
};

// A block packs one group and computes its tiles' prefix counts. It leaves the group's total for
// scan_kernel.
template <class Kind>
__global__ __launch_bounds__(kPackThreads) void pack_kernel(const __grid_constant__ Kind kind,
                                                            const __grid_constant__ Batch batch) {
  using Words = Vec<uint64_t>;
  constexpr int kThreadsPerTile = kTile / 128;
  __shared__ uint4 group[kPackThreads];
  const int64_t word = grid_thread() * 2, tile = grid_thread() / kThreadsPerTile;
  const bool exists = tile < batch.first.tiles();
  Words taken;
  if (batch.taken_before && exists) taken = Words::load_aligned(batch.taken_before + word);

#pragma unroll 1
  for (int k = 0; k < batch.count; ++k) {
    const PackedMask packed = batch.first.sibling(k);
    kind.read_group(batch.masks[k], int64_t{blockIdx.x} * kGroup, packed.numel,
                    reinterpret_cast<uint32_t*>(group));
    __syncthreads();  // Threads count bits that others wrote. The scan's barrier guards the reuse.
    Words bits = Words::load_aligned(reinterpret_cast<uint64_t*>(group + threadIdx.x));
#pragma unroll
    for (int w = 0; w < Words::kWords; ++w) taken.words[w] |= bits.words[w] &= ~taken.words[w];
    if (exists) Operand<uint64_t>(packed.words()).store(word, 2, bits);

    const BlockSum sum = block_sum<kPackThreads>(popcount(bits.get(0)) + popcount(bits.get(1)));
    if (exists && threadIdx.x % kThreadsPerTile == 0) packed.tile_prefixes()[tile] = sum.before;
    if (threadIdx.x == 0) {
      packed.group_prefixes()[blockIdx.x] = gridDim.x == 1 ? 0 : sum.total;
      if (gridDim.x == 1) packed.write_header(sum.total);
    }
  }
  if (batch.taken_after && exists) taken.store_aligned(batch.taken_after + word);
}

// A block turns the totals of one mask's groups into their exclusive prefix sum.
__global__ __launch_bounds__(kScanThreads) void scan_kernel(const PackedMask masks) {
  constexpr int N = 4;
  const PackedMask packed = masks.sibling(blockIdx.x);
  const Operand<uint64_t> prefix_counts(packed.group_prefixes());
  int64_t total = 0;
  for (int64_t first = 0; first < packed.groups(); first += N * kScanThreads) {
    const int64_t i = first + threadIdx.x * N;
    const int valid = overlap(i, N, packed.groups());
    Vec<uint64_t, N> counts = prefix_counts.load<N>(i, valid);
    const BlockSum sum =
        block_sum<kScanThreads>(counts.get(0) + counts.get(1) + counts.get(2) + counts.get(3));
    int64_t prefix_count = total + sum.before;
#pragma unroll
    for (int e = 0; e < N; ++e) {
      const int64_t count = counts.get(e);
      counts.set(e, prefix_count);
      prefix_count += count;
    }
    prefix_counts.store(i, valid, counts);
    total += sum.total;
    __syncthreads();  // The next round reuses the scan's storage.
  }
  if (threadIdx.x == 0) packed.write_header(total);
}

__global__ __launch_bounds__(kThreads) void count_before_kernel(const job::CountBefore job,
                                                                int64_t n) {
  const int64_t j = grid_thread();
  if (j >= n) return;
  const int64_t position = job.positions.data ? job.positions.row(j)
                           : job.mask.test(j) ? j
                                              : kNoRow;
  job.output[j] = position == kNoRow ? kNoRow : job.mask.count_before(position);
}

__global__ void assert_count_kernel(const job::AssertCount job) {
  assert(*job.count >= job.least && *job.count <= job.most &&
         "torchmask: the values do not match the trues of their mask, or a position is uncovered");
}

// Writing straight to pinned memory answers sooner than the copy engine does.
__global__ void post_counts_kernel(const job::PostCounts job) {
  for (int64_t i = threadIdx.x; i < job.n; i += blockDim.x)
    job.host[i] = job.counts ? job.counts[i * job.stride] : 0;
}

void launch_pack(const MaskView& model, const Batch& batch, const Queue& queue) {
  const auto start = [&](auto kind) {
    launch<kPackThreads>(queue, pack_kernel<decltype(kind)>, batch.first.groups(), kind, batch);
  };
  if (model.element_size == MaskView::kBits) return start(Bits{model.layout});
  with_element(model.element_size, [&](auto element) {
    with_map(all_flat(model), [&](auto map) {
      using Map = typename decltype(map)::type;
      start(Elements<decltype(element), Map>{Map(model.layout), model.significant});
    });
  });
}

bool are_alike(const MaskView& a, const MaskView& b) {
  return all_flat(a, b) && a.element_size == b.element_size && a.significant == b.significant;
}

}  // namespace

template <>
void run(const job::Pack& job, const Queue& queue) {
  uint64_t* taken = nullptr;
  for (int64_t k = 0; k < job.count && job.first.numel > 0;) {
    const MaskView& model = job.masks[k];
    Batch batch{0, {}, job.first.sibling(k), taken, nullptr};
    do {
      batch.masks[batch.count++] = job.masks[k++].data;
    } while (k < job.count && batch.count < Batch::kMaxMasks && are_alike(model, job.masks[k]));
    if (k < job.count) {
      if (!taken) taken = queue.scratch<uint64_t>(job.first.tiles() * PackedMask::kWordsPerTile);
      batch.taken_after = taken;
    }
    launch_pack(model, batch, queue);
  }
  if (job.first.groups() != 1) launch<kScanThreads>(queue, scan_kernel, job.count, job.first);
}

template <>
void run(const job::CountBefore& job, const Queue& queue) {
  const int64_t n = job.positions.data ? job.positions.count : job.mask.numel;
  launch(queue, count_before_kernel, ceil_div(n, kThreads), job, n);
}

template <>
void run(const job::AssertCount& job, const Queue& queue) {
  launch<1>(queue, assert_count_kernel, 1, job);
}

template <>
void run(const job::PostCounts& job, const Queue& queue) {
  launch<kWarp>(queue, post_counts_kernel, 1, job);
}

}  // namespace torchmask::cuda
