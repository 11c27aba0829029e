// How every stand-in reaches the driver: with dlopen, one dlsym, and cuGetProcAddress for the rest.
// NVIDIA's libraries do the same, so this is the path on which the quota library must catch them.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

namespace stand_in {

inline CUresult look_up(const char* name, void** out, int version, cuuint64_t flags,
                        CUdriverProcAddressQueryResult* status) {
  static const auto get_address = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    void* found = driver != nullptr ? dlsym(driver, "cuGetProcAddress_v2") : nullptr;
    return reinterpret_cast<decltype(&cuGetProcAddress_v2)>(found);
  }();
  if (get_address == nullptr) return CUDA_ERROR_STUB_LIBRARY;
  return get_address(name, out, version, flags, status);
}

// A function of the driver's. If the driver lacks it, or there is no driver, each call fails.
template <typename Signature>
class DriverCall;

template <typename... Parameters>
class DriverCall<CUresult(Parameters...)> {
 public:
  explicit DriverCall(const char* name) { look_up(name, &address_, CUDA_VERSION, 0, nullptr); }

  CUresult operator()(Parameters... arguments) const {
    if (address_ == nullptr) return CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER;
    return reinterpret_cast<CUresult (*)(Parameters...)>(address_)(arguments...);
  }

 private:
  void* address_ = nullptr;
};

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace stand_in

// The call's name is taken before cuda.h renames it, and its type afterwards. DRIVER_AS is for the
// few whose newest version cuda.h does not rename them to.
#define DRIVER(function) DRIVER_AS(#function, function)
#define DRIVER_AS(name, variant)                                     \
  ([]() -> const auto& {                                             \
    static const stand_in::DriverCall<decltype(variant)> call(name); \
    return call;                                                     \
  }())
