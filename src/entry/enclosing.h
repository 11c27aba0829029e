// Which slice a process is in.
#pragma once

#include <optional>
#include <string>

#include "base/environment.h"
#include "ledger/terms.h"

namespace gpuslice {

// The directory of the slice that `environment` names. That slice may have ended.
std::optional<std::string> slice_named_in(const Environment& environment);

// Whether the slice that had this directory has yet to be freed.
bool is_live_slice(const std::string& directory);

// The terms of the slice that has this directory. Nothing if its ledger cannot be opened, and as
// below if it cannot be understood.
std::optional<ledger::Terms> terms_in(const std::string& directory);

// The terms of the slice that this process is in, if it is in one. Throws Error(kInvalid) if its
// ledger cannot be understood.
std::optional<ledger::Terms> enclosing_slice();

// Throws if this process is in a live slice, where a second one would get it past its limits.
void refuse_to_nest();

}  // namespace gpuslice
