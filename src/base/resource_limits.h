// The limits that `ulimit` sets. A process inherits them from whoever starts it, and cannot raise a
// hard one, so a daemon is bound by those of the command that happened to start it.
#pragma once

#include <sys/types.h>

namespace gpuslice {

// Raises this process's soft limits to what a daemon may need, as far as its hard limits allow.
// Safe between fork and exec.
void lift_soft_limits() noexcept;

// Whether a daemon that this process started would have more of something than `daemon` can, and
// less of nothing. Amounts beyond what it may need do not count. False if that cannot be told.
bool could_give_higher_limits_than(pid_t daemon);

}  // namespace gpuslice
