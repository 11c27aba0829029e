#pragma once

#include <dlfcn.h>

#include "base/error.h"

namespace gpuslice::nvidia {

inline constexpr const char* kTrySimulator =
    "install NVIDIA's driver, or try gpuslice without a GPU: gpuslice-sim -- COMMAND";

// One of the driver's libraries, loaded for good. Throws Error(kNoDriver) if it is missing.
class Library {
 public:
  explicit Library(const char* soname) : handle_(dlopen(soname, RTLD_NOW)) {
    if (handle_ == nullptr) {
      throw Error(Code::kNoDriver, fmt::format("no NVIDIA driver was found ({})", dlerror()),
                  kTrySimulator);
    }
  }

  bool has(const char* name) const { return dlsym(handle_, name) != nullptr; }

  // Calls a function by name. One that this driver is too old to have gives `absent`.
  template <typename Function, typename Result, typename... Arguments>
  Result call(const char* name, Result absent, Arguments... arguments) const {
    auto* function = reinterpret_cast<Function*>(dlsym(handle_, name));
    return function != nullptr ? function(arguments...) : absent;
  }

 private:
  void* handle_;
};

}  // namespace gpuslice::nvidia
