// The driver API's types, written from NVIDIA's documentation.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sim::cuda {

// X(constant, value, name, description)
// clang-format off
#define SIM_RESULTS(X) \
  X(kSuccess, 0, "SUCCESS", "no error") \
  X(kInvalidValue, 1, "ERROR_INVALID_VALUE", "invalid argument") \
  X(kOutOfMemory, 2, "ERROR_OUT_OF_MEMORY", "out of memory") \
  X(kNotInitialized, 3, "ERROR_NOT_INITIALIZED", "initialization error") \
  X(kDeinitialized, 4, "ERROR_DEINITIALIZED", "driver shutting down") \
  X(kDeviceUnavailable, 46, "ERROR_DEVICE_UNAVAILABLE", "CUDA-capable device(s) is/are busy or unavailable") \
  X(kNoDevice, 100, "ERROR_NO_DEVICE", "no CUDA-capable device is detected") \
  X(kInvalidDevice, 101, "ERROR_INVALID_DEVICE", "invalid device ordinal") \
  X(kInvalidContext, 201, "ERROR_INVALID_CONTEXT", "invalid device context") \
  X(kUnsupportedLimit, 215, "ERROR_UNSUPPORTED_LIMIT", "limit is not supported on this architecture") \
  X(kFileNotFound, 301, "ERROR_FILE_NOT_FOUND", "file not found") \
  X(kOperatingSystem, 304, "ERROR_OPERATING_SYSTEM", "OS call failed or operation not supported on this OS") \
  X(kInvalidHandle, 400, "ERROR_INVALID_HANDLE", "invalid resource handle") \
  X(kIllegalState, 401, "ERROR_ILLEGAL_STATE", "the operation cannot be performed in the present state") \
  X(kNotFound, 500, "ERROR_NOT_FOUND", "named symbol not found") \
  X(kNotReady, 600, "ERROR_NOT_READY", "device not ready") \
  X(kIllegalAddress, 700, "ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered") \
  X(kPeerAccessEnabled, 704, "ERROR_PEER_ACCESS_ALREADY_ENABLED", "peer access is already enabled") \
  X(kNoPeerAccess, 705, "ERROR_PEER_ACCESS_NOT_ENABLED", "peer access has not been enabled") \
  X(kContextDestroyed, 709, "ERROR_CONTEXT_IS_DESTROYED", "context is destroyed") \
  X(kAlreadyRegistered, 712, "ERROR_HOST_MEMORY_ALREADY_REGISTERED", "part or all of the requested memory range is already mapped") \
  X(kNotRegistered, 713, "ERROR_HOST_MEMORY_NOT_REGISTERED", "pointer does not correspond to a registered memory region") \
  X(kNotPermitted, 800, "ERROR_NOT_PERMITTED", "operation not permitted") \
  X(kNotSupported, 801, "ERROR_NOT_SUPPORTED", "operation not supported") \
  X(kMpsConnectionFailed, 805, "ERROR_MPS_CONNECTION_FAILED", "MPS client failed to connect to the MPS control daemon or the MPS server") \
  X(kMpsRpcFailure, 806, "ERROR_MPS_RPC_FAILURE", "the remote procedural call between the MPS server and the MPS client failed") \
  X(kMpsServerNotReady, 807, "ERROR_MPS_SERVER_NOT_READY", "MPS server is not ready to accept new MPS client requests") \
  X(kMpsMaxClients, 808, "ERROR_MPS_MAX_CLIENTS_REACHED", "the hardware resources required to create MPS client have been exhausted") \
  X(kMpsClientTerminated, 810, "ERROR_MPS_CLIENT_TERMINATED", "the MPS client has been terminated by the server") \
  X(kCaptureUnsupported, 900, "ERROR_STREAM_CAPTURE_UNSUPPORTED", "operation not permitted when stream is capturing") \
  X(kCaptureInvalidated, 901, "ERROR_STREAM_CAPTURE_INVALIDATED", "operation failed due to a previous error during capture") \
  X(kCaptureMerge, 902, "ERROR_STREAM_CAPTURE_MERGE", "operation would result in a merge of separate capture sequences") \
  X(kCaptureUnmatched, 903, "ERROR_STREAM_CAPTURE_UNMATCHED", "capture was not ended in the same stream as it began") \
  X(kCaptureUnjoined, 904, "ERROR_STREAM_CAPTURE_UNJOINED", "capturing stream has unjoined work") \
  X(kCaptureIsolation, 905, "ERROR_STREAM_CAPTURE_ISOLATION", "dependency created on uncaptured work in another stream") \
  X(kCaptureImplicit, 906, "ERROR_STREAM_CAPTURE_IMPLICIT", "operation would make the legacy stream depend on a capturing blocking stream") \
  X(kCapturedEvent, 907, "ERROR_CAPTURED_EVENT", "operation not permitted on an event last recorded in a capturing stream") \
  X(kCaptureWrongThread, 908, "ERROR_STREAM_CAPTURE_WRONG_THREAD", "attempt to terminate a thread-local capture sequence from another thread") \
  X(kUpdateFailed, 910, "ERROR_GRAPH_EXEC_UPDATE_FAILURE", "the graph update was not performed because it included changes which violated constraints specific to instantiated graph update") \
  X(kUnknown, 999, "ERROR_UNKNOWN", "unknown error")
// clang-format on

using Result = int;
#define X(constant, value, ...) constexpr Result constant = value;
SIM_RESULTS(X)
#undef X

using Handle = const void*;  // Of a stream, event, module, pool, graph and so on.
using Address = uint64_t;
using HostFunction = void (*)(void*);

inline const Handle kLegacyStream = reinterpret_cast<Handle>(1);
inline const Handle kPerThreadStream = reinterpret_cast<Handle>(2);

struct Location {
  static constexpr int kDevice = 1, kHost = 2, kCurrentNumaNode = 4;
  int type, id;
};
constexpr int kPinned = 1;           // The type of an allocation.
constexpr int kPosixDescriptor = 1;  // The type of a shareable handle.

struct AllocationProperties {
  int type, handle_types;
  Location location;
  void* windows;
  unsigned char flags[8];
};

struct PoolProperties {
  int type, handle_types;
  Location location;
  void* windows;
  size_t max_size;
  unsigned char rest[56];
};

// What one process gives another so that it can use an allocation.
struct SharedPointer {
  uint64_t magic, account, gpu, size;
  unsigned char rest[32];
};

struct Dimensions {
  unsigned x, y, z;
};

struct LaunchShape {
  Dimensions grid, block;
  unsigned shared_memory;
};

}  // namespace sim::cuda
