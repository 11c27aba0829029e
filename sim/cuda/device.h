// The limits of a simulated GPU's multiprocessors, which are an A100's.
#pragma once

#include <algorithm>
#include <cstdint>

namespace sim::cuda {

constexpr int kThreadsInBlock = 1024;
constexpr int kThreadsOnSm = 2048;
constexpr int kBlocksOnSm = 32;
constexpr int kSharedMemoryInBlock = 48 << 10;
constexpr int kOptInSharedMemoryInBlock = 163 << 10;
constexpr int kSharedMemoryOnSm = 164 << 10;

// How many blocks of that many threads fit on one multiprocessor.
constexpr uint64_t resident_blocks(uint64_t threads) {
  return threads > kThreadsInBlock ? 0 : std::min<uint64_t>(kBlocksOnSm, kThreadsOnSm / threads);
}

}  // namespace sim::cuda
