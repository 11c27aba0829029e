// HAMi-core's environment variables, which limit a process that is in no slice.
#pragma once

#include <climits>
#include <optional>
#include <string_view>

#include "ledger/view.h"

namespace gpuslice::quota::hami {

// Bytes, or a number with a binary unit in any spelling: 512m, 0.5g, 1Gi, 2 GiB.
std::optional<std::uint64_t> parse_size(std::string_view text);

// In hundredths of a percent.
std::optional<std::uint64_t> parse_percent(std::string_view text);

// Whether any of the variables asks for a limit or a ledger, or a job runs on the default ledger.
bool is_wanted();

// Fills in all of the terms but the GPUs' count and UUIDs, by CUDA ordinal. If a variable cannot be
// read, says so on stderr and returns false.
[[nodiscard]] bool read_terms(ledger::Terms& terms);

// A supervisor may hand on the library and drop the variables. So where `terms` have no limit they
// take the running job's, as under HAMi-core. That is what its first process has left in the
// ledger.
void take_jobs_limits(ledger::View& view, ledger::Terms& terms);
void leave_limits(ledger::View& view, const ledger::Terms& terms);

// Says on stderr which of HAMi's settings are here and have no effect.
void name_ignored(bool in_slice);

ledger::Text<PATH_MAX> ledger_path();

}  // namespace gpuslice::quota::hami
