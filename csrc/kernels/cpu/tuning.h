// The constants that were chosen by measurement, on a Xeon with AVX-512 and an EPYC with AVX2. They
// change speed, and at most the rounding of a sum whose order is free.
#pragma once

#include <cstdint>

namespace torchmask::cpu::tuning {

// Below this many bytes of work a thread, waking the pool costs more than it saves.
constexpr int64_t kGrainBytes = 128 << 10;

// Prefetch distances: in a sequential pass, and along a list of indices. Only the start of a long
// row is prefetched.
constexpr int kStreamBytesAhead = 2048;
constexpr int kElementsAhead = 32;
constexpr int kRowsAhead = 8;
constexpr int64_t kRowStartBytes = 512;

// Random accesses to less memory than this need no prefetch.
constexpr uint64_t kUncachedBytes = 512 << 10;

// With fewer than one true in this many, visiting them one by one beats shuffling every vector.
constexpr int kSparseRatio = 16;

// A gather lists its offsets once for all outer rows, if each gets at most this many elements.
constexpr int64_t kSharedOffsets = 64;

// A longer row is copied by the C library.
constexpr int64_t kInlineCopyBytes = 128;

// Vectors of Philox blocks in flight, to hide the multiplier. AVX2's was measured on an EPYC.
constexpr int kAvx2PhiloxVectors = 2, kAvx512PhiloxVectors = 4;

// Reductions of fewer elements than this take their terms as they come, however wide their rows.
// The output's elements count too, if they would then have to be widened or divided for a mean.
constexpr int64_t kUnsortedElements = 1 << 18;

// Threads share such a reduction by a dim of its table: the outermost that gives this many pieces,
// each of at least this many bytes, so that few cache lines have two writers.
constexpr int64_t kEnoughPieces = 64, kUnsharedBytes = 256;

// A digit's histogram should stay in L1. Each block of the list has one.
constexpr int kSortDigitBits = 11, kSortBlocks = 64;

// A long list of additions to few rows is cut into at most this many parts, for threads to share.
constexpr int64_t kAdditionParts = 16;

// Dropped values a thread that dropout_linear makes at a time, and that must stay in its cache.
constexpr int64_t kProductElements = 64 << 10;

}  // namespace torchmask::cpu::tuning
