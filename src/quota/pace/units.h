// The quantities that pacing deals in.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "ledger/terms.h"

namespace gpuslice::quota::pace {

// A length of time, or a reading of CLOCK_MONOTONIC.
using Nanos = std::int64_t;

inline constexpr Nanos kMicrosecond = 1'000;
inline constexpr Nanos kMillisecond = 1'000'000;
inline constexpr Nanos kSecond = 1'000'000'000;
inline constexpr Nanos kNever = INT64_MAX;
inline constexpr auto kRelaxed = std::memory_order_relaxed;

// How long the GPU may serve one process before it turns to the next. A generous figure.
inline constexpr Nanos kHardwareSlice = 3 * kMillisecond;

// Whether `time`, which may be garbage, is less than `distance` from `now` in either direction.
constexpr bool is_within(Nanos time, Nanos distance, Nanos now) {
  return time > now - distance && time < now + distance;
}

// What a job may have of one GPU's time.
struct Share {
  std::uint32_t compute;  // as in ledger::GpuTerms
  bool burst;
  int priority = 0;  // -1, 0 or 1

  constexpr bool is_guaranteed() const { return compute != 0; }
  constexpr bool is_fraction() const { return compute != 0 && compute < ledger::kWholeCompute; }
  // Whether the job may use time that no guarantee claims.
  constexpr bool may_borrow() const { return burst || !is_fraction(); }

  constexpr Nanos earned_in(Nanos time) const { return time * compute / ledger::kWholeCompute; }
  // Only for a share that is guaranteed.
  constexpr Nanos time_to_earn(Nanos credit) const {
    return credit * ledger::kWholeCompute / compute;
  }
};

// Folds `word` into a hash. Every bit of the result depends on every bit of both.
constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t word) {
  hash = (hash ^ word) * 0x9e37'79b9'7f4a'7c15;
  hash = (hash ^ hash >> 32) * 0xd6e8'feb8'6659'fd93;
  return hash ^ hash >> 32;
}

}  // namespace gpuslice::quota::pace
