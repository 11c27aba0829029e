// Whether a process in mode overlap really is an MPS client.
//
// A client that finds no daemon runs on without one, and so without its compute limit. No one
// source of evidence is there on every driver, so each is used where it answers.
#pragma once

#include <sys/types.h>

#include <optional>

#include "abi/cuda.h"
#include "ledger/terms.h"
#include "quota/identity.h"

namespace gpuslice::quota {

enum class Attachment {
  kAttached,
  kDetached,
  // Until a context shows otherwise:
  kProbablyAttached,
  kProbablyDetached,
};

// The process that holds a pipe directory's lock, as a live daemon does; 0 if it is outside our PID
// namespace.
std::optional<pid_t> find_daemon(const char* pipe_directory);

// By the driver's own word.
bool is_mps_enabled(CUdevice device);

// After cuInit.
Attachment judge_attachment(const ledger::Terms& terms, CUdevice device, const char* uuid);

// After the first context, with the GPU's listings from around its creation.
bool confirm_attachment(Attachment so_far, const Identity& identity, const Listing& before,
                        const Listing& after);

// After this process's first context on a GPU. MPS gives each process a fixed part of the SMs, so
// one more than the slice declared takes the job over its `compute`.
void warn_of_extra_process(const ledger::Terms& terms, std::uint32_t compute, std::size_t gpu);

constexpr bool is_mps_error(CUresult result) {
  return result >= CUDA_ERROR_MPS_CONNECTION_FAILED &&
         result <= CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED;
}

// Tells the user and the agent. `error` is the driver's, or CUDA_SUCCESS if it ran on without MPS.
// Returns the error that the program should get.
CUresult report_mps_failure(const ledger::Terms& terms, CUresult error);

}  // namespace gpuslice::quota
