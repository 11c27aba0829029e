// The quota library, as it is installed on the host.
#pragma once

#include <string>
#include <string_view>

namespace gpuslice {

inline constexpr const char* kQuotaLibrary = "libgpuslice-quota.so";
inline constexpr std::string_view kPreloadSeparators = ": ";

// Where it should be. Nothing is checked.
std::string installed_quota_library();

// The same, as LD_PRELOAD can name it. The loader skips a library that it cannot load and runs the
// job unlimited, so this throws unless this user can load it.
std::string preloadable_quota_library();

}  // namespace gpuslice
