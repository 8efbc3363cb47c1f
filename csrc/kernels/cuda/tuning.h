// The constants that were chosen by measurement, on an H100 and an H200. They change speed, and at
// most the rounding of a sum whose order is free.
#pragma once

#include <cstdint>

namespace torchmask::cuda::tuning {

constexpr int kThreads = 128;

// Resident threads a multiprocessor, for __launch_bounds__, which limits their registers.
constexpr int kDropoutThreads = 768;
constexpr int kProductThreads = 512;
constexpr int kReduceThreads = 896, kScalarReduceThreads = 512, kTieMaskThreads = 640;
constexpr int kDotThreads = 1024, kAnyDotThreads = 768;

// 16-byte vectors that a thread has in flight.
constexpr int kDropoutVectors = 4;
constexpr int kTileVectors = 4;
constexpr int kFillVectors = 4;
constexpr int kPackVectors = 8;
constexpr int kRowVectors = 2;
constexpr int kReduceVectors = 4, kScalarReduceVectors = 8;
constexpr int kDotVectors = 4, kMessageDotVectors = 2;
constexpr int kTermVectors = 4;

// Single elements that a thread has in flight.
constexpr int kStridedElements = 8;
constexpr int kVisitElements = 8;
constexpr int kUnmaskElements = 8;
constexpr int kGatherElements = 8;
constexpr int kScatterElements = 4;
constexpr int kPartialSums = 8;

// A block of SDDMM takes at most this many pieces, and fewer until there are this many blocks.
constexpr int kDotPiecesPerBlock = 4096, kLeastDotBlocks = 1024;

// Patches of 1 KiB in each warp's pipeline, in the one-pass product.
constexpr int kProductPatches = 6;

// The TF32 product is cut into bands of at least this many features, if it has too few tokens to
// fill the GPU.
constexpr int kLeastBandWidth = 1024;

// With fewer features than this, most warps of the one-pass product would have no columns.
constexpr int kOnePassFeatures = 128;

// Above this rank, a product that drops nothing runs faster in cuBLAS.
constexpr int64_t kUndroppedRank = 32;

// Transposed dropout: the columns and threads of a tile, and the tiles on a multiprocessor.
constexpr int kTileColumns = 256, kTileThreads = 128, kResidentTiles = 8;

// Data that one warp of compress or merge passes through shared memory.
constexpr int kSliceBytes = 4096;

// A mask is sparse when fewer than one element in this many is true. Its trues are then fetched one
// by one, and a warp takes several tiles.
constexpr int kSparseRatio = 16;
constexpr int kSparseTiles = 4;

// A gather that writes this much, in all and for each index, has its indices checked first. The
// host then need not wait for its end.
constexpr uint64_t kHeavyGatherBytes = 4 << 20;
constexpr uint64_t kHeavyBytesPerIndex = 256;

// For rows of this many elements or more, compress computes their indices while the host waits for
// the count.
constexpr int64_t kEarlyListWidth = 128;

// Reductions of fewer elements than this take atomics where the order is free, however wide their
// rows. The second figure is for those that then need a copy of the output in a wider type.
constexpr int64_t kUnsortedElements = 1 << 24, kUnsortedWidenedElements = 1 << 22;

// With this many ids, a sort takes so long that it pays to ask first whether they need one.
constexpr int64_t kLongSort = 1 << 21;

// With this many members, their sources no longer stay in L2 beside the rows. A pass of
// its own then brings them into the members' sorted order.
constexpr int64_t kUncachedMembers = 1 << 22;

// With this many terms to a row, on average, atomics queue up for longer than a sort takes.
constexpr int64_t kCrowdedRow = 4096;

// Threads a multiprocessor, for grid-stride kernels.
constexpr int kLoopingThreads = 2048;

}  // namespace torchmask::cuda::tuning
