#include "quota/mps.h"

#include "quota/environment.h"
#include "quota/hami.h"
#include "quota/log.h"
#include "quota/real.h"
#include "quota/socket.h"
#include "quota/source.h"

namespace gpuslice::quota {
namespace {

std::optional<int> attribute(CUdevice device, CUdevice_attribute name) {
  int value = 0;
  if (REAL(cuDeviceGetAttribute)(&value, name, device) != CUDA_SUCCESS) return std::nullopt;
  return value;
}

// The daemon takes one caller at a time. Knocking with the wrong type of socket tells a live
// socket from a stale one without becoming a caller. gVisor refuses that knock in either case, and
// there the daemon's lock tells.
bool daemon_is_listening(const ledger::Terms& terms) {
  const KeepErrno keep;
  ledger::Text<sizeof terms.mps_pipe_directory + 8> path;
  std::snprintf(path.data(), path.size(), "%s/control", terms.mps_pipe_directory.data());
  const int error = Socket(SOCK_DGRAM).connect(path.data());
  return error == 0 || error == EPROTOTYPE ||
         (error == ECONNREFUSED && find_daemon(terms.mps_pipe_directory.data()));
}

// No GPU with thread percentages has more than 128 cores in an SM. For a MIG instance NVML may
// count its parent's.
bool sees_only_some_sms(CUdevice device, const char* uuid) {
  if (ledger::is_instance(uuid)) return false;
  const std::optional<int> sms = attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  return sms && *sms * 128U < count_cores(uuid).value_or(0);
}

const char* describe(CUresult error) {
  switch (error) {
    case CUDA_SUCCESS:
      return "this process did not attach to MPS and would have run with no compute limit";
    case CUDA_ERROR_MPS_RPC_FAILURE:
      return "this process has lost its MPS server";
    case CUDA_ERROR_MPS_SERVER_NOT_READY:
      return "the MPS server is recovering from a fault, or serves another user";
    case CUDA_ERROR_MPS_MAX_CLIENTS_REACHED:
    case CUDA_ERROR_MPS_MAX_CONNECTIONS_REACHED:
      return "the GPU has as many MPS clients as it allows (48, or 60 from CUDA 13.1)";
    default:
      return "this process could not connect to MPS";
  }
}

}  // namespace

std::optional<pid_t> find_daemon(const char* pipe_directory) {
  const KeepErrno keep;
  ledger::Text<256> path;  // MPS allows the directory 87 bytes.
  std::snprintf(path.data(), path.size(), "%s/control_lock", pipe_directory);
  const int fd = open(path.data(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (fd < 0) return std::nullopt;
  struct flock lock {};
  lock.l_type = F_WRLCK;
  const bool is_held = fcntl(fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  close(fd);
  return is_held ? std::optional(lock.l_pid) : std::nullopt;
}

bool is_mps_enabled(CUdevice device) {
  return attribute(device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED).value_or(0) != 0;
}

Attachment judge_attachment(const ledger::Terms& terms, CUdevice device, const char* uuid) {
  if (is_mps_enabled(device) || sees_only_some_sms(device, uuid)) return Attachment::kAttached;
  if (!daemon_is_listening(terms)) return Attachment::kDetached;
  // A client that can reach its daemon attaches or fails, so only a plain "no" counts against it.
  return attribute(device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED) ? Attachment::kProbablyDetached
                                                            : Attachment::kProbablyAttached;
}

bool confirm_attachment(Attachment so_far, const Identity& identity, const Listing& before,
                        const Listing& after) {
  if (after.knows_mps_clients) {
    const std::optional<std::uint32_t> pid = identity.pid();
    if (const ListedProcess* us = pid ? after.find(*pid) : nullptr) return us->is_mps_client;
    const auto is_new_client = [&](const ListedProcess& process) {
      return process.is_mps_client && before.find(process.pid) == nullptr;
    };
    if (std::ranges::any_of(after.processes, is_new_client)) return true;
  }
  return so_far == Attachment::kProbablyAttached;
}

void warn_of_extra_process(const ledger::Terms& terms, std::uint32_t compute, std::size_t gpu) {
  if (terms.mode != ledger::Mode::kOverlap || compute == 0 || compute >= ledger::kWholeCompute)
    return;
  const std::size_t count = source.view().count_users_of(gpu);
  if (count <= terms.processes) return;
  // Slurm's tasks declare nothing, and are each given their part of the share.
  const char* own = std::getenv(kThreadPercentage);
  const std::uint64_t part = own != nullptr ? hami::parse_percent(own).value_or(0) : 0;
  if (part != 0 && part != terms.launch_percentage * std::uint64_t{100} && part * count <= compute)
    return;
  log(Level::kWarning,
      "slice \"%s\" has %zu processes on one GPU but declared %u, so it can use more SMs than its "
      "compute share; run it with --processes %zu, or --mode isolated",
      terms.name.data(), count, terms.processes, count);
}

CUresult report_mps_failure(const ledger::Terms& terms, CUresult error) {
  ledger::Head& head = source.view().head();
  head.last_mps_failure = static_cast<std::int32_t>(error);
  ++head.mps_failures;
  const bool is_full = error >= CUDA_ERROR_MPS_MAX_CLIENTS_REACHED;
  log(Level::kError, "slice \"%s\": %s (pipe directory %s); %s, or use --mode isolated",
      terms.name.data(), describe(error), terms.mps_pipe_directory.data(),
      is_full ? "run fewer processes on it" : "see `gpuslice ls`");
  return error != CUDA_SUCCESS ? error : CUDA_ERROR_MPS_CONNECTION_FAILED;
}

}  // namespace gpuslice::quota
