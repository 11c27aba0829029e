#include "quota/identity.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <string_view>

#include "quota/socket.h"
#include "quota/source.h"

namespace gpuslice::quota {
namespace {

constexpr int kAgentDeadlineMs = 100;

bool is_in_host_pid_namespace() {
  constexpr std::string_view kHost = "pid:[4026531836]";  // The kernel's PROC_PID_INIT_INO.
  std::array<char, 32> link{};
  return readlink("/proc/self/ns/pid", link.data(), link.size() - 1) > 0 && link.data() == kHost;
}

// 0 if there is no agent, or it does not know, or it is slow.
std::uint32_t ask_agent() {
  if (source.origin() != Origin::kSlice) return 0;
  const Socket socket(SOCK_STREAM);
  if (socket.connect(source.path_in_slice(ledger::kPidSocket).data()) != 0) return 0;
  pollfd answer{.fd = socket.fd(), .events = POLLIN};
  ledger::PidReply reply{};
  const bool answered = poll(&answer, 1, kAgentDeadlineMs) == 1 &&
                        read(socket.fd(), &reply, sizeof reply) == sizeof reply;
  return answered && reply.version == ledger::kPidReplyVersion ? std::max(reply.host_pid, 0) : 0;
}

// A PID that NVML is expected to use for us, and that fits the listings; or 0.
std::uint32_t confirmed_pid(const Listing& before, const Listing& after) {
  const auto is_new = [&](std::uint32_t pid) {
    return after.find(pid) != nullptr && before.find(pid) == nullptr;
  };
  const auto own = static_cast<std::uint32_t>(getpid());
  const bool is_host_pid = is_in_host_pid_namespace();
  if (is_host_pid && is_new(own)) return own;
  const std::uint32_t told = ask_agent();
  if (told != 0 && is_new(told)) return told;
  if (is_new(own)) return own;  // Some drivers list PIDs as the caller's namespace knows them.
  // After an exec, the driver may still have been listing the program that this one replaced.
  if (told != 0 && after.find(told) != nullptr) return told;
  // In a container our own PID may also be a stranger's on the host, but then we would be new.
  const bool has_newcomers = std::ranges::any_of(after.processes, is_new, &ListedProcess::pid);
  const bool is_likely = is_host_pid || (!has_newcomers && own != ledger::kSandboxPid);
  return is_likely && after.find(own) != nullptr ? own : 0;
}

}  // namespace

void Identity::learn(const Listing& before, const Listing& after, std::uint64_t held,
                     bool under_mps) {
  if (pid() || after.processes.empty()) return;
  const KeepErrno keep;
  const std::uint32_t confirmed = confirmed_pid(before, after);
  const auto could_be_us = [&](const ListedProcess& process) {
    if (confirmed != 0) return process.pid == confirmed;
    if (process.pid == ledger::kSandboxPid) return false;
    // Under MPS, a newcomer to the plain list is the server or a stranger.
    return before.find(process.pid) == nullptr && (process.is_mps_client || !under_mps) &&
           process.bytes.value_or(held) >= held &&
           (candidates_.empty() || std::ranges::count(candidates_, process.pid) != 0);
  };
  Buffer<std::uint32_t> found(std::ranges::count_if(after.processes, could_be_us));
  if (found.empty()) return;
  std::uint32_t* next = found.begin();
  for (const ListedProcess& process : after.processes) {
    if (could_be_us(process)) *next++ = process.pid;
  }
  candidates_ = std::move(found);
  is_ours_alone_ = confirmed != 0 && confirmed != ledger::kSandboxPid;
}

std::optional<std::uint64_t> Identity::usage(const Listing& listing) {
  const auto is_ruled_out = [&](std::uint32_t candidate) {
    return listing.find(candidate) == nullptr || (!pid() && source.view().is_claimed(candidate));
  };
  // Partitioning keeps them all, in case none survives.
  const auto ruled_out = std::ranges::partition(
      candidates_, [&](std::uint32_t candidate) { return !is_ruled_out(candidate); });
  if (ruled_out.size() == candidates_.size()) return std::nullopt;
  candidates_.truncate(candidates_.size() - ruled_out.size());

  std::optional<std::uint64_t> least = UINT64_MAX;  // An unknown figure is less than any other.
  for (const std::uint32_t candidate : candidates_) {
    const ListedProcess& process = *listing.find(candidate);
    least = std::min(least, process.is_repeated && !is_ours_alone_ ? std::nullopt : process.bytes);
  }
  return least;
}

}  // namespace gpuslice::quota
