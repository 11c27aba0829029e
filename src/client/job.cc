#include "client/job.h"

#include <elf.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <cstring>

#include "base/error.h"
#include "base/files.h"
#include "base/installation.h"
#include "base/text.h"
#include "base/utf8.h"
#include "ledger/terms.h"
#include "mps/site.h"
#include "protocol/state_directory.h"

namespace gpuslice {
namespace {

constexpr const char* kQuotaLibrary = "libgpuslice-quota.so";
constexpr std::string_view kPreloadSeparators = ": ";

std::optional<std::string> why_unloadable(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) return describe_errno(errno);
  // Root can open it all the same, but a job that changes user could not.
  if ((status.st_mode & (S_IRUSR | S_IRGRP | S_IROTH)) == 0) return describe_errno(EACCES);
  Elf64_Ehdr header{};
  if (read(file.get(), &header, sizeof header) != sizeof header ||
      std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_type != ET_DYN) {
    return "it is not a shared library";
  }
  if (header.e_shoff + std::size_t{header.e_shnum} * header.e_shentsize >
      std::size_t(status.st_size)) {
    return "it is cut short";
  }
  if (struct statvfs volume{};
      fstatvfs(file.get(), &volume) == 0 && (volume.f_flag & ST_NOEXEC) != 0) {
    return "its filesystem is mounted noexec";
  }
  return std::nullopt;
}

bool is_preloadable(std::string_view path) {
  return path.find_first_of(kPreloadSeparators) == std::string_view::npos;
}

// LD_PRELOAD has no quoting, so a path with a space or a colon is reached through a link.
std::string link_with_plain_name(const std::string& library) {
  StateDirectory state = StateDirectory::for_client();
  if (!state.allows_agent_on_demand() || !is_preloadable(state.path())) {
    state = StateDirectory::personal();
  }
  state.claim();
  const std::string link =
      fmt::format("{}/lib-{:x}", state.path(), std::hash<std::string>()(library));
  if (symlink(parent_path(library).c_str(), link.c_str()) != 0 && errno != EEXIST) {
    throw_errno("create", link);
  }
  return fmt::format("{}/{}", link, kQuotaLibrary);
}

// Ours goes last: sanitizers insist on being first, and a tracer after ours would be bypassed.
std::string extend_preload(const std::string& existing, const std::string& library) {
  for (const std::string& entry : words(existing, kPreloadSeparators)) {
    if (entry == library) return existing;
  }
  return existing.empty() ? library : existing + ":" + library;
}

}  // namespace

std::string preloadable_quota_library() {
  const std::string path = installed_library(kQuotaLibrary);
  if (const auto why = why_unloadable(path)) {
    throw Error(Code::kSystem, fmt::format("cannot load the quota library {}: {}", path, *why),
                "make it readable or reinstall gpuslice, since no limit would hold without it");
  }
  return is_preloadable(path) ? path : link_with_plain_name(path);
}

std::vector<Assignment> job_environment(const Slice& slice, const std::string& quota_library,
                                        const Environment& inherited) {
  std::vector<std::string> ordinals;
  std::vector<std::string> memory_limits;
  for (const Grant& grant : slice.grants) {
    memory_limits.push_back(
        fmt::format("{}={}M", ordinals.size(), std::max<Bytes>(grant.memory / kMiB, 1)));
    ordinals.push_back(std::to_string(ordinals.size()));
  }
  const auto when = [](bool wanted, std::string value) {
    return wanted ? std::optional(std::move(value)) : std::nullopt;
  };
  const bool overlap = slice.mode == Mode::kOverlap;
  std::vector<Assignment> assignments{
      {"LD_PRELOAD", extend_preload(inherited.get("LD_PRELOAD").value_or(""), quota_library)},
      {ledger::kSliceVariable, slice.directory},
      {"CUDA_VISIBLE_DEVICES", join(ordinals, ",")},
      {"CUDA_DEVICE_ORDER", "PCI_BUS_ID"},
  };
  if (slice.is_unshared() && !overlap) return assignments;  // MPS is the job's own affair.
  assignments.push_back({mps::kPipeVariable, when(overlap, slice.mps_pipe_directory)});
  assignments.push_back(
      {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
       when(slice.launch_percentage > 0, std::to_string(slice.launch_percentage))});
  // The second line of defence, for a process that loses the library.
  assignments.push_back({"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT",
                         when(overlap && slice.enforced(), join(memory_limits, ","))});
  return assignments;
}

void refuse_to_nest() {
  for (const std::string& directory :
       {std::string(ledger::kContainerSlice), variable(ledger::kSliceVariable).value_or("")}) {
    if (!directory.empty() && access((directory + "/" + ledger::kLedgerFile).c_str(), F_OK) == 0) {
      throw Error(Code::kInvalid, "this process is in a slice already, and slices do not nest",
                  "run the command as it is, or from outside the slice");
    }
  }
}

std::string summarize_command(const std::vector<std::string>& command) {
  std::string line;
  for (const std::string& word : command) {
    if (line.size() > kMaxCommandLength) break;
    line += (line.empty() ? "" : " ") + printable(shell_quote(word.substr(0, kMaxCommandLength)));
  }
  return abbreviate(line, kMaxCommandLength);
}

}  // namespace gpuslice
