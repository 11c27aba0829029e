// The exit statuses that several commands share.
#pragma once

namespace gpuslice::cli {

constexpr int kSomeFailed = 1;
/// Tells gpuslice's own failure from that of the program that it runs, as in env and timeout.
constexpr int kOwnFailure = 125;

}  // namespace gpuslice::cli
