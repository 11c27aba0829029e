// The little that is known of what device memory holds: what the host has set or copied there since
// the last kernel of unknown behaviour. Everything else reads as zeros.
//
// Frameworks send counts and indices through the GPU and read them back, which is why anything is
// kept. A kernel makes all of it forgotten, since old bytes would look like the kernel's results.
#pragma once

#include <span>
#include <string>

#include "cuda/abi.h"

namespace sim::cuda::contents {

// Fills the range with repeats of the pattern. An empty one stands for zeros.
void write(Address to, uint64_t size, std::string pattern);
void read(std::span<char> to, Address from);
void copy(Address to, Address from, uint64_t size);
void forget();

}  // namespace sim::cuda::contents
