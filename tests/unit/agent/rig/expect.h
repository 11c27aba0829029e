#pragma once

#include <gtest/gtest.h>

#include "base/text.h"
#include "rig/machine.h"

#define EXPECT_HAS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

namespace gpuslice::rig {

inline Demand isolated(int gibibytes) {
  return {.memory = gibibytes * kGiB, .mode = Mode::kIsolated};
}
inline Demand overlap(int gibibytes) {
  return {.memory = gibibytes * kGiB, .mode = Mode::kOverlap};
}

inline Demand on_gpu(int index, Demand demand) {
  demand.gpus = {std::to_string(index)};
  return demand;
}

// Empty unless the reply is a refusal.
inline std::string refusal_in(const protocol::Reply& reply) {
  const auto* failure = std::get_if<protocol::Failure>(&reply);
  return failure != nullptr ? failure->cause : "";
}

inline std::string warnings_of(Machine& machine, const Job& job) {
  return join(machine.status_of(job).warnings, "\n");
}

inline testing::AssertionResult starts(Machine& machine, const Job& job,
                                       Milliseconds limit = 2min) {
  if (machine.wait_until([&] { return !job.is_asking(); }, limit) && job.is_running()) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << job.name() << " has not started. " << job.refusal();
}

}  // namespace gpuslice::rig
