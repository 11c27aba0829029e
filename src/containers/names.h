// The names by which an engine, its user and gpuslice's hooks find each other.
#pragma once

namespace gpuslice::containers {

inline constexpr const char* kVendor = "gpuslice.io";
// The device that has no size of its own.
inline constexpr const char* kCustomDevice = "gpuslice.io/slice=custom";
// Each holds options of `gpuslice run`. The annotation wins, since an image can set the variable.
inline constexpr const char* kOptionsVariable = "GPUSLICE_OPTIONS";
inline constexpr const char* kOptionsAnnotation = "gpuslice.io/options";

// Unlisted subcommands of `gpuslice`. Installed specs and scripts name them.
inline constexpr const char* kOciHookCommand = "oci-hook";
inline constexpr const char* kEnrootHookCommand = "enroot-hook";

}  // namespace gpuslice::containers
