// The real driver and NVML. REAL(cuMemAlloc_v2) is a pointer to the driver's own function, or
// in a job that may be suspended to that function's door (suspend/gate.h).
//
// Any declared function can be named; nothing has to be registered. Its library is loaded at the
// first call. If the library or the function is missing, the call returns an error that says so.
// One that is called with a lock held must be in start.cc's list.
#pragma once

#include <algorithm>
#include <atomic>
#include <type_traits>

#include "abi/cuda.h"
#include "abi/nvml.h"
#include "quota/suspend/gate.h"

#define REAL_FUNCTION(function) ::gpuslice::quota::Real<decltype(::function), #function>
#define REAL_ADDRESS(function) (REAL_FUNCTION(function)::address)
#define REAL(function) (REAL_ADDRESS(function).load(std::memory_order_acquire))

namespace gpuslice::quota {

using Dlsym = void* (*)(void*, const char*);

// glibc's, not ours.
Dlsym real_dlsym();

enum class Loading { kIfNeeded, kNever };

// A function of libcuda or, if its name begins with "nvml", of NVML. Null if there is none.
void* find_real(const char* name, Loading loading);

// Whether that function is loaded, and no library between the one that holds the address `caller`
// and the function's own has another of its name.
bool is_real_next_after(const void* caller, const char* name);

template <std::size_t kSize>
struct FunctionName {
  consteval FunctionName(const char (&name)[kSize]) { std::copy_n(name, kSize, text); }
  char text[kSize]{};
};

template <typename Signature, FunctionName kName>
struct Real;

template <typename Result, typename... Parameters, FunctionName kName>
struct Real<Result(Parameters...), kName> {
  using Pointer = Result (*)(Parameters...);

  static bool is_resolved() { return address.load(std::memory_order_acquire) != first_call; }

  [[gnu::cold]] static bool resolve() {
    if (is_resolved()) return true;
    const auto found = reinterpret_cast<Pointer>(
        gate::guard(kName.text, find_real(kName.text, Loading::kIfNeeded)));
    if (found != nullptr) address.store(found, std::memory_order_release);
    return found != nullptr;
  }

  [[gnu::cold]] static Result first_call(Parameters... parameters) {
    if (resolve()) return address.load()(parameters...);
    if constexpr (std::is_same_v<Result, CUresult>) {
      return CUDA_ERROR_SHARED_OBJECT_SYMBOL_NOT_FOUND;
    } else {
      return NVML_ERROR_FUNCTION_NOT_FOUND;
    }
  }

  static inline constinit std::atomic<Pointer> address = first_call;
};

// Keeps the library's own driver calls from invalidating a stream capture, on any thread.
class RelaxedCapture {
 public:
  RelaxedCapture() : changed_(REAL(cuThreadExchangeStreamCaptureMode)(&mode_) == CUDA_SUCCESS) {}
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() {
    if (changed_) REAL(cuThreadExchangeStreamCaptureMode)(&mode_);
  }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool changed_;
};

// What the null stream means depends on which twin of a call it was passed to.
enum class Twin { kLegacy, kPerThread };

// A handle for the same stream that means the same to either twin.
inline CUstream spell_out(CUstream stream, Twin twin) {
  if (stream != nullptr) return stream;
  return twin == Twin::kPerThread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
}

// Whether work given to the stream would be recorded instead of run.
inline bool is_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  REAL(cuStreamIsCapturing)(stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace gpuslice::quota
