// The quota library, as it is installed on the host.
#pragma once

#include <string>
#include <string_view>

#include "base/process.h"

namespace gpuslice {

inline constexpr const char* kQuotaLibrary = "libgpuslice-quota.so";
inline constexpr const char* kPreloadVariable = "LD_PRELOAD";
inline constexpr std::string_view kPreloadSeparators = ": ";

// Where it should be. Nothing is checked.
std::string installed_quota_library();

// The loader skips a library that it cannot load and runs the job unlimited, so this throws unless
// this user can load it.
std::string loadable_quota_library();
// The same, as LD_PRELOAD can name it.
std::string preloadable_quota_library();
// Its directory, if LD_LIBRARY_PATH can name that, and a job would find no other library there.
std::optional<std::string> searchable_library_directory();

// Whether the file is a program that starts with no loader, so that nothing can be preloaded.
bool is_static_program(const std::string& path);

// Whether the process, which has that environment, was to preload the library and runs without it.
// It reads /proc, and so can block.
bool has_lost_quota_library(const Process& process, const Environment& environment);

}  // namespace gpuslice
