// A stand-in for NCCL on one node, with a process or a thread for each rank. A collective is a
// kernel that spins until every rank has launched its own. No data passes between ranks: each takes
// its own input for everybody's.
#include <nccl.h>

#include <chrono>
#include <cstring>
#include <filesystem>
#include <set>
#include <string>
#include <thread>

#include "simulated_kernel.h"

namespace fs = std::filesystem;
using stand_in::address_of;

struct ncclComm {
  int ranks, rank;
  uint64_t channel;
  CUdeviceptr buffers;
};

namespace {

constexpr size_t kBufferBytes = 64 << 20;
constexpr std::chrono::minutes kJoinTimeout{5};

stand_in::SimulatedKernel meeting("sim_meet");

// An ID is a number that no other communicator on the machine has. It names the directory where the
// ranks find each other, and the channel on which their kernels meet.
fs::path directory_for(uint64_t number) {
  const char* machine = std::getenv("GPUSLICE_SIM_DIR");
  return fs::path(machine != nullptr ? machine : "/nonexistent") / "tmp" /
         ("nccl-" + std::to_string(number));
}

// As NCCL does, this waits for every rank, and refuses two on one GPU.
ncclResult_t join(const fs::path& directory, int ranks, int rank) {
  CUdevice device = 0;
  std::array<char, 32> bus{};
  if (DRIVER_AS("cuCtxGetDevice", cuCtxGetDevice_v2)(&device, nullptr) != CUDA_SUCCESS ||
      DRIVER(cuDeviceGetPCIBusId)(bus.data(), bus.size(), device) != CUDA_SUCCESS) {
    return ncclUnhandledCudaError;
  }
  std::error_code error;
  fs::create_symlink(bus.data(), directory / std::to_string(rank), error);
  if (error) return ncclSystemError;

  const auto deadline = std::chrono::steady_clock::now() + kJoinTimeout;
  std::set<fs::path> gpus;
  for (int other = 0; other < ranks;) {
    const fs::path gpu = fs::read_symlink(directory / std::to_string(other), error);
    if (!error) {
      gpus.insert(gpu);
      ++other;
    } else if (std::chrono::steady_clock::now() > deadline) {
      return ncclRemoteError;
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
  return std::ssize(gpus) == ranks ? ncclSuccess : ncclInvalidUsage;
}

size_t bytes_in(size_t count, ncclDataType_t type) {
  switch (type) {
    case ncclFloat16:
    case ncclBfloat16:
      return 2 * count;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return 4 * count;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return 8 * count;
    default:
      return count;
  }
}

// Meets the other ranks, and leaves that many copies of the input side by side.
ncclResult_t collect(ncclComm_t comm, cudaStream_t stream, CUdeviceptr from, CUdeviceptr to,
                     size_t bytes, int copies = 1) {
  CUresult result = meeting.launch(stream, 1, {comm->channel, static_cast<uint64_t>(comm->ranks)});
  for (int copy = 0; copy < copies && result == CUDA_SUCCESS; ++copy, to += bytes) {
    if (to != from) result = DRIVER(cuMemcpyAsync)(to, from, bytes, stream);
  }
  return result == CUDA_SUCCESS ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t report(int* out, int value) {
  *out = value;
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGetVersion(int* out) { return report(out, NCCL_VERSION_CODE); }

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage: two ranks are on one GPU"
                                    : "the stand-in for NCCL failed";
}
const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* out) {
  uint64_t number = 0;
  std::error_code error;
  while (!fs::create_directory(directory_for(number), error) && !error) ++number;
  *out = {};
  std::memcpy(out->internal, &number, sizeof number);
  return error ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* out, int ranks, ncclUniqueId id, int rank) {
  if (rank < 0 || rank >= ranks) return ncclInvalidArgument;
  uint64_t number = 0;
  std::memcpy(&number, id.internal, sizeof number);
  if (const ncclResult_t result = join(directory_for(number), ranks, rank)) return result;
  CUdeviceptr buffers = 0;
  if (DRIVER(cuMemAlloc)(&buffers, kBufferBytes) != CUDA_SUCCESS) return ncclUnhandledCudaError;
  *out = new ncclComm{.ranks = ranks, .rank = rank, .channel = number, .buffers = buffers};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(out, ranks, id, rank);
}

// Freeing the buffers waits for the collectives, so there is nothing to finalize first.
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  DRIVER(cuMemFree)(comm->buffers);
  delete comm;
  return ncclSuccess;
}

// A kernel that waits for a dead rank cannot be stopped, so its buffers are left.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

// Every call reports its own failure at once.
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* out) { return *out = ncclSuccess; }

ncclResult_t ncclCommCount(ncclComm_t comm, int* out) { return report(out, comm->ranks); }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* out) { return report(out, comm->rank); }

// No collective blocks its caller, so those of a group can be launched as they come.
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  return collect(comm, stream, address_of(from), address_of(to), bytes_in(count, type));
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return collect(comm, stream, address_of(from), address_of(to), bytes_in(count, type),
                 comm->rank == root ? 1 : 0);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return collect(comm, stream, address_of(from), address_of(to), bytes_in(count, type),
                 comm->rank == root ? 1 : 0);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return collect(comm, stream, address_of(from), address_of(to), bytes_in(count, type),
                 comm->ranks);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = bytes_in(count, type);
  return collect(comm, stream, address_of(from) + comm->rank * bytes, address_of(to), bytes);
}
