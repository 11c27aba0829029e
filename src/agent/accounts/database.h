// Every job, in SQLite. All of this blocks, and each call opens the file afresh, so that one which
// has been removed or moved is not written to in vain.
#pragma once

#include <span>

#include "protocol/messages.h"

namespace gpuslice::accounts {

inline constexpr std::size_t kMostRows = 10'000;  // of a report; the rest are summed in one more

// Throws Error(kInvalid) unless sum() can answer it.
void validate(const protocol::AskUsage& question);

// Each job needs an id and an end, which for one that still runs is the present. It replaces what
// was stored for it before. Jobs that ended before `oldest` are removed.
//
// A file that turns out to be damaged is set aside under another name, and a new one is begun.
void store(const std::string& path, std::span<const SliceStatus> jobs, Timestamp oldest);

// A job that began before `question.since` counts for the part of its time that came after.
UsageReport sum(const std::string& path, const protocol::AskUsage& question);

}  // namespace gpuslice::accounts
