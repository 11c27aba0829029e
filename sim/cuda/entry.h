// How the driver's functions are defined, so that each is exported and known to cuGetProcAddress.
#pragma once

#include "cuda/abi.h"

namespace sim::cuda {

struct EntryPoint {
  const char* symbol;
  int since;  // The lowest CUDA version for which cuGetProcAddress gives it.
  const void* address;
};

}  // namespace sim::cuda

// Followed by the function's body. The linker gathers the EntryPoints into an array.
#define ENTRY(symbol, since, parameters)                                 \
  extern "C" [[gnu::visibility("default")]] Result symbol parameters;    \
  [[gnu::used, gnu::section("entry_points"),                             \
    gnu::aligned(alignof(EntryPoint))]] const EntryPoint symbol##_entry{ \
      #symbol, since, reinterpret_cast<const void*>(&(symbol))};         \
  Result symbol parameters

// A function and its _ptsz twin, with a parameter called `stream`. Followed by the body of both,
// where the null stream has become kLegacyStream or kPerThreadStream.
#define STREAM_ENTRY(symbol, since, twin_since, parameters, arguments) \
  static Result symbol##_body parameters;                              \
  ENTRY(symbol, since, parameters) {                                   \
    if (stream == nullptr) stream = kLegacyStream;                     \
    return symbol##_body arguments;                                    \
  }                                                                    \
  ENTRY(symbol##_ptsz, twin_since, parameters) {                       \
    if (stream == nullptr) stream = kPerThreadStream;                  \
    return symbol##_body arguments;                                    \
  }                                                                    \
  static Result symbol##_body parameters

// A function that uses the default stream, and its _ptds twin. Both return `result`, in which that
// stream is called `stream`.
#define DEFAULT_STREAM_ENTRY(symbol, since, parameters, result) \
  ENTRY(symbol, since, parameters) {                            \
    const Handle stream = kLegacyStream;                        \
    return result;                                              \
  }                                                             \
  ENTRY(symbol##_ptds, 7000, parameters) {                      \
    const Handle stream = kPerThreadStream;                     \
    return result;                                              \
  }
